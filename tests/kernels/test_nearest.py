from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxmem_kernels import nearest_keys

slow = partial(pytest.param, marks=pytest.mark.slow)


def operands(rows, slots, width, *episodes):
    rng, shapes = np.random.default_rng(0), ((rows, width), (slots, width), (rows, slots))
    return [rng.normal(size=(*episodes, *shape)).astype(np.float32) for shape in shapes]


def check(got, queries, keys, bias):
    scores = queries.astype(float) @ keys.astype(float).swapaxes(-1, -2) + bias
    places = np.argsort(-scores, kind="stable")[..., :4]
    np.testing.assert_array_equal(got[1], places)
    np.testing.assert_allclose(got[0], np.take_along_axis(scores, places, -1), atol=1e-4)


def test_the_reference_matches_float64():
    check(nearest_keys(*(given := operands(3, 50, 8)), 4, implementation="xla"), *given)


@pytest.mark.parametrize("size", [(3, 300, 24), slow((70, 130, 72)), slow((1, 4, 8))], ids=str)
def test_a_kernel_matches_float64(kernels, size):
    check(nearest_keys(*(given := operands(*size)), 4, implementation=kernels), *given)


def test_the_best_may_share_a_lane_and_the_first_wins_a_tie(kernels):
    queries, keys, bias = operands(2, 700, 8)
    queries, bias = 0 * queries, np.full_like(bias, -1)
    bias[0, [5, 133, 261, 389, 517]] = 1, 1, 3, 1, 2
    bias[1, 1:] = -np.inf  # fewer than k are left
    check(nearest_keys(queries, keys, bias, 4, implementation=kernels), queries, keys, bias)


@pytest.mark.slow
@pytest.mark.parametrize("own_bank", [True, False])
def test_episodes_have_a_bank_each_or_share_one(kernels, own_bank):
    queries, keys, bias = operands(2, 140, 8, 3)
    keys, search = keys if own_bank else keys[0], partial(nearest_keys, implementation=kernels)
    got = jax.vmap(search, (0, 0 if own_bank else None, 0, None))(queries, keys, bias, 4)
    check(got, queries, keys, bias)


@pytest.mark.slow
def test_gradients_of_two_orders_match_xlas(kernels):
    def gradients(implementation):
        def loss(given):
            return (nearest_keys(*given, 4, implementation=implementation)[0] ** 2).sum()

        def twice(given):
            first = jax.grad(loss)(given)
            return sum((x**2).sum() for x in first), first

        return jax.tree.leaves(jax.grad(twice, has_aux=True)(operands(2, 70, 8)))

    for got, expected in zip(gradients(kernels), gradients("xla"), strict=True):
        assert expected.any()
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-3)


def traced(implementation, sharding=None):
    """Two episodes with Qwen3-4B's keys."""
    shapes = (2, 32, 7680), (2, 100_000, 7680), (2, 32, 100_000)
    search = jax.vmap(partial(nearest_keys, k=4, implementation=implementation))
    return jax.jit(search).trace(
        *(jax.ShapeDtypeStruct(shape, jnp.float32, sharding=sharding) for shape in shapes)
    )


def test_real_shapes_lower(platform):
    target, call = {"tpu": ("tpu", "tpu_custom_call"), "gpu": ("cuda", "mosaic_gpu")}[platform]
    assert call in traced(platform).lower(lowering_platforms=(target,)).as_text()


@pytest.mark.cuda_compiler
def test_the_cuda_compiler_takes_real_shapes(h100):
    assert "mosaic_gpu" in traced("gpu", h100).lower().compile().as_text()


@pytest.mark.libtpu
def test_the_tpu_compiler_takes_real_shapes():
    from jax.experimental import topologies

    device = topologies.get_topology_desc("v5e:2x2", platform="tpu").devices[0]
    program = traced("tpu", jax.sharding.SingleDeviceSharding(device))
    assert "tpu_custom_call" in program.lower().compile().as_text()


@pytest.mark.parametrize(
    ("slots", "k", "cause"), [(5, 6, "from 1 to the number of keys"), (4, 2, "do not fit")]
)
def test_a_mistake_is_named(slots, k, cause):
    queries, keys, bias = operands(2, 5, 8)
    with pytest.raises(ValueError, match=cause):
        nearest_keys(queries, keys[:slots], bias, k)
