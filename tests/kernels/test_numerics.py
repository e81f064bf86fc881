from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxmem_kernels import low_rank_projection, low_rank_update

slow = partial(pytest.param, marks=pytest.mark.slow)
# tokens, inputs, outputs, rank
SIZES = [
    (5, 72, 40, 6),
    slow((1, 576, 960, 6)),
    slow((131, 960, 576, 130)),
    slow((530, 128, 256, 16)),
    slow((3, 128, 128, 1536)),
    slow((7, 2560, 128, 6)),
    slow((7, 128, 9728, 6)),
    slow((7, 9728, 64, 6)),
    slow((2, 1100, 1030, 3)),
]


def arrays(dtypes, *shapes):
    """For JAX, and the same values in float64."""
    rng = np.random.default_rng(0)
    rounded = [jnp.asarray(rng.normal(size=s), t) for s, t in zip(shapes, dtypes, strict=True)]
    return rounded, [np.asarray(x).astype(np.float64) for x in rounded]


def assert_near(got, expected, tolerance=1e-5):
    assert got.shape == expected.shape
    assert np.abs(np.asarray(got, np.float64) - expected).max() <= tolerance * abs(expected).max()


def check_both(implementation, size):
    t, i, o, r = size
    (x, w, a, b, g), (X, W, A, B, G) = arrays("fffff", (t, i), (i, o), (i, r), (r, o), (t, o))
    assert_near(low_rank_projection(x, w, a, b, implementation=implementation), X @ (W + A @ B))
    updated = low_rank_update(b, x, a, g, 0.25, implementation=implementation)
    assert_near(updated, B - 0.25 * A.T @ (X.T @ G))


@pytest.mark.parametrize("size", SIZES, ids=str)
def test_float32_matches_float64(kernels, size):
    check_both(kernels, size)


def test_the_reference_matches_float64():
    check_both("xla", (9, 72, 40, 6))


def test_the_reference_rounds_a_bfloat16_result_once():
    x, w, a, b = (
        jnp.array(m, jnp.bfloat16) for m in ([[1, 1]], [[256], [0.75]], [[1], [1]], [[-128]])
    )
    assert low_rank_projection(x, w, a, b, implementation="xla").item() == 0.75


@pytest.mark.parametrize("low", ["w", "xwabg"])
def test_bfloat16_is_summed_in_float32(kernels, low):
    types = [jnp.bfloat16 if name in low else jnp.float32 for name in "xwabg"]
    (x, w, a, b, g), (X, W, A, B, G) = arrays(
        types, (9, 256), (256, 64), (256, 6), (6, 64), (9, 64)
    )
    rounded = np.asarray(x.astype(jnp.bfloat16)).astype(np.float64)
    tolerance = 1e-5 if low == "w" else 2**-8  # the result's own rounding
    y = low_rank_projection(x, w, a, b, implementation=kernels)
    updated = low_rank_update(b, x, a, g, 0.25, implementation=kernels)
    assert (y.dtype, updated.dtype) == (x.dtype, b.dtype)
    assert_near(y, rounded @ W + X @ A @ B, tolerance)
    assert_near(updated, B - 0.25 * (X @ A).T @ G, tolerance)


@pytest.mark.parametrize(
    ("own", "tokens"), [("xb", 1), ("xab", 3), slow("xab", 70), slow("x", 2), slow("wb", 2)]
)
def test_each_episode_has_its_own_factors(kernels, own, tokens):
    shapes = {"x": (tokens, 24), "w": (24, 16), "a": (24, 6), "b": (6, 16)}
    ours, (X, W, A, B) = arrays("ffff", *((2, 3) * (n in own) + s for n, s in shapes.items()))
    axes = tuple(0 if name in own else None for name in shapes)

    def both(x, w, a, b):
        y = low_rank_projection(x, w, a, b, implementation=kernels)
        return y, low_rank_update(b, x, a, y, 0.5, implementation=kernels)

    y, updated = jax.vmap(jax.vmap(both, axes), axes)(*ours)
    assert_near(y, Y := X @ (W + A @ B))
    assert_near(updated, B - 0.5 * (X @ A).mT @ Y)


def test_an_episode_that_is_not_finite_leaves_the_others_alone(kernels):
    (x, w, a, b), (X, W, A, B) = arrays("ffff", (3, 1, 8), (8, 8), (3, 8, 2), (3, 2, 8))
    project = jax.vmap(partial(low_rank_projection, implementation=kernels), (0, None, 0, 0))
    y = project(x, w, a.at[0].set(jnp.nan), b.at[1].set(jnp.inf))
    assert not np.isfinite(y[:2]).any()
    assert_near(y[2], (X @ (W + A @ B))[2])


@pytest.mark.slow
def test_second_order_gradients_through_a_scan_match_the_reference(kernels):
    inputs, _ = arrays("fffff", (2, 2, 3, 8), (8, 8), (8, 2), (2, 8), ())

    def meta_gradient(implementation):
        project = partial(low_rank_projection, implementation=implementation)

        def episode(xs, w, a, b, rate):
            def write(b, x):
                b -= 0.01 * jax.grad(lambda b: jnp.sin(project(x, w, a, b) / 8).sum())(b)
                return low_rank_update(b, x, a, x, rate / 50, implementation=implementation), None

            return jnp.sin(project(xs, w, a, jax.lax.scan(write, b, xs)[0]) / 8).sum()

        def loss(*inputs):
            return jax.vmap(episode, (0, None, None, None, None))(*inputs).sum()

        return jax.jit(jax.grad(loss, range(5)))(*inputs)

    for got, expected in zip(meta_gradient(kernels), meta_gradient("xla"), strict=True):
        assert_near(got, np.asarray(expected), 1e-4)
