"""Long passes: fused attention, and the blocks that XLA takes in its place."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import subjaxprs

from jaxmem.models.attention import FUSED_FROM, KV, QUERY_BLOCK, _attend_fused, attend, make_layout
from jaxmem.models.config import DecoderConfig
from jaxmem_kernels import using
from jaxmem_kernels.choice import candidates, kernels_for

CONFIG = DecoderConfig(8, 32, 8, 1, 2, 1, 16)


def attention(attend, queries, own, prefix, mask, prefix_mask, window=None):
    layout = make_layout(CONFIG, mask, 0, mask.shape[1], prefix_mask)
    return attend(queries, KV(*own), KV(*prefix), layout, window) * mask[:, None, :, None]


def by_definition(queries, own, prefix, mask, prefix_mask, window):
    """One row at a time, with its padding cut out."""
    result = jnp.zeros(queries.shape)
    for row, real in enumerate(mask):
        k, v = jnp.concatenate([prefix[:, 0, 0, prefix_mask[0]], own[:, row, 0][:, real]], 1)
        back = np.arange(prefix_mask.sum(), len(k))[:, None] - np.arange(len(k))
        scores = jnp.matmul(queries[row][:, real], k.T, precision="highest")
        shares = jax.nn.softmax(scores, where=(back >= 0) & (back < (window or len(k))))
        mixed = jnp.matmul(shares, v.astype(shares.dtype), precision="highest")
        result = result.at[row, :, real].set(mixed.swapaxes(0, 1))
    return result


@pytest.mark.slow
@pytest.mark.parametrize("window", [None, 100])
def test_fused_attention_has_the_values_and_gradients_of_the_definition(platform, window):
    real = any(name.startswith(platform) for name in candidates())
    if not real and jax.default_backend() != "cpu":
        pytest.skip("The interpreters are tested on a CPU")
    rng, dtype = np.random.default_rng(0), jnp.bfloat16 if real else jnp.float32
    shapes = (2, 2, FUSED_FROM, 16), (2, 2, 1, FUSED_FROM, 16), (2, 1, 1, 9, 16)
    queries, own, prefix = (jnp.asarray(rng.normal(size=shape), dtype) for shape in shapes)
    masks = rng.uniform(size=(2, FUSED_FROM)) < 0.8, rng.uniform(size=(1, 9)) < 0.8

    def with_gradients(f):
        operands = queries.astype(jnp.float32) / 4, own, prefix
        result, backward = jax.vjp(lambda *xs: f(*xs, *masks, window), *operands)
        return result, *backward(result)

    kernels = kernels_for(platform) if real else type(kernels_for(platform))(interpret=True)
    got = with_gradients(partial(attention, partial(_attend_fused, kernels.attend)))
    for x, expected in zip(got, jax.jit(lambda: with_gradients(by_definition))(), strict=True):
        assert abs(x - expected).max() <= (3e-2 if real else 1e-4) * abs(expected).max()


def at_the_papers_length():
    def total(*operands):
        return attention(attend, *operands).sum()

    time, array = 12_288, jax.ShapeDtypeStruct
    own, prefix = (array((2, 1, 8, n, 128), jnp.bfloat16) for n in (time, 700))
    masks = (array((1, n), bool) for n in (time, 700))
    queries = array((1, 32, time, 128), jnp.float32)
    return jax.jit(jax.grad(total, (0, 1, 2))).trace(queries, own, prefix, *masks)


def largest_array(jaxpr):
    own = (math.prod(v.aval.shape) for equation in jaxpr.eqns for v in equation.outvars)
    return max([0, *own, *map(largest_array, subjaxprs(jaxpr))])


def test_the_papers_context_makes_no_square_of_scores_in_xla():
    with using("xla"):
        assert largest_array(at_the_papers_length().jaxpr.jaxpr) == 32 * QUERY_BLOCK * 12_288


def test_splash_attention_lowers_for_a_tpu_and_makes_no_array_of_scores():
    with using("tpu"):
        traced = at_the_papers_length()
    assert "tpu_custom_call" in traced.lower(lowering_platforms=("tpu",)).as_text()
    assert largest_array(traced.jaxpr.jaxpr) == 32 * 13_312 * 128  # the queries, in whole blocks
