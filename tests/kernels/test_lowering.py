"""Lowering needs no device. It checks block shapes and layouts, and for a GPU shared memory too."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax.extend.core import subjaxprs

from jaxmem_kernels import low_rank_projection, low_rank_update

# inputs, outputs, rank, tokens
CASES = {
    "135m-decode": (576, 1536, 6, 1),
    "360m-ridge": (2560, 960, 1536, 77),
    "4b-decode": (2560, 9728, 6, 1),
    "4b-ridge": (9728, 2560, 1536, 1001),
    "8b-prefill": (4096, 12288, 6, 2048),
    "8b-graft-decode": (12288, 4096, 2048, 4),
    "8b-graft-prefill": (12288, 4096, 2048, 2048),
}
EPISODES = 8


def traced(implementation, case, dtype, sharding=None):
    """Both operations and a gradient, for episodes with an A and a B each."""
    i, o, r, t = CASES[case]

    def episode(x, a, b, w):
        y, backward = jax.vjp(
            lambda x, b: low_rank_projection(x, w, a, b, implementation=implementation), x, b
        )
        return backward(y), low_rank_update(b, x, a, y, 0.1, implementation=implementation)

    array = partial(jax.ShapeDtypeStruct, sharding=sharding)
    own = [array((EPISODES, *shape), jnp.float32) for shape in ((t, i), (i, r), (r, o))]
    return jax.jit(jax.vmap(episode, (0, 0, 0, None))).trace(*own, array((i, o), dtype))


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float32", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "case", [c if c == "4b-decode" else pytest.param(c, marks=pytest.mark.slow) for c in CASES]
)
def test_real_shapes_lower_with_every_product_in_a_kernel(platform, case, dtype):
    target, call = {"tpu": ("tpu", "tpu_custom_call"), "gpu": ("cuda", "mosaic_gpu")}[platform]
    text = traced(platform, case, dtype).lower(lowering_platforms=(target,)).as_text()
    assert call in text and "dot_general" not in text


def kernel_calls(jaxpr):
    yield from (x.params for x in jaxpr.eqns if x.primitive.name == "pallas_call")
    for inner in subjaxprs(jaxpr):
        yield from kernel_calls(inner)


@pytest.mark.parametrize(("chip", "mebibytes"), [("TPU v4", 16), ("TPU v5", 64)])
def test_a_tpu_kernel_asks_for_no_more_memory_than_its_chip_has(chip, mebibytes):
    device = jax.sharding.AbstractDevice(chip, 1, "tpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device)):
        program = traced("tpu:1024", "8b-graft-prefill", "float32")
    calls = list(kernel_calls(program.jaxpr.jaxpr))
    for call in calls:
        blocks = [x.aval.size * x.aval.dtype.itemsize for x in call["jaxpr"].invars]
        scratch = blocks.pop()
        assert 2 * sum(blocks) + scratch <= call["compiler_params"].vmem_limit_bytes
        assert mebibytes / 2 < call["compiler_params"].vmem_limit_bytes / 2**20 < mebibytes
    assert len(calls) >= 2


@pytest.mark.cuda_compiler
@pytest.mark.parametrize("tile", [64, 128])
@pytest.mark.parametrize("case", ["4b-decode", "4b-ridge"])
def test_the_cuda_compiler_takes_real_shapes(case, tile, h100):
    program = traced(f"gpu:{tile}", case, "bfloat16", h100)
    assert "mosaic_gpu" in program.lower().compile().as_text()


@pytest.mark.libtpu
@pytest.mark.parametrize("tile", [256, 512, 1024])
@pytest.mark.parametrize("chip", ["v5e", "v6e"])
@pytest.mark.parametrize("case", CASES)
def test_the_tpu_compiler_takes_real_shapes(case, chip, tile):
    from jax.experimental import topologies

    device = topologies.get_topology_desc(f"{chip}:2x2", platform="tpu").devices[0]
    program = traced(f"tpu:{tile}", case, "bfloat16", jax.sharding.SingleDeviceSharding(device))
    assert "tpu_custom_call" in program.lower().compile().as_text()
