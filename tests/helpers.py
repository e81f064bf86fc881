from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from jaxmem.models.fast_weights import LowRank, Site
from jaxmem.models.parts import projection_shape

REFERENCES = Path(__file__).parent / "references"
FAMILIES = ["llama", "llama3", "qwen2", "qwen3", "qwen3_5", "qwen3_next"]
FAMILIES += ["smollm3", "granite4", "olmo2", "gemma3"]
SITES = (Site(1, "v"), Site(1, "down"), Site(2, "gate"))


def random_delta(model, seed, sites=SITES, rank=3):
    rng = np.random.default_rng(seed)

    def change(inputs, outputs):
        shapes = (inputs, rank), (rank, outputs)
        return LowRank(*(jnp.asarray(rng.normal(0, 0.3, s), jnp.float32) for s in shapes))

    return {site: change(*projection_shape(model.config, site.projection)) for site in sites}


def dense(fast_weights):
    """Δ as full matrices, which do not depend on how it is factored."""
    return {
        site: np.asarray(a, np.float64) @ np.asarray(b, np.float64)
        for site, (a, b) in fast_weights.items()
    }


def slots_of(bank):
    """A bank's keys and values by question, which do not depend on where they lie."""
    (keys, bags, hashes), entries = jax.device_get(bank[:2])
    return {
        tuple(hashes[n].tolist()): (
            keys[n],
            bags[n],
            *(x[entries.owners == n + 1] for x in entries[:2]),
        )
        for n in np.flatnonzero(bank.slots.used)
    }


def stack(trees):
    return jax.tree.map(lambda *xs: jnp.stack(xs), *trees)


def assert_close(actual, expected, tolerance=1e-4):
    """Integers must be equal; floats within `tolerance` of the array's largest value."""

    def check(a, e):
        if jnp.issubdtype(e.dtype, jax.dtypes.prng_key):
            a, e = jax.random.key_data(a), jax.random.key_data(e)
        if jnp.issubdtype(e.dtype, jnp.floating):
            scale = float(np.abs(e).max(initial=0))
            np.testing.assert_allclose(a, e, rtol=0, atol=tolerance * scale, equal_nan=False)
        else:
            np.testing.assert_array_equal(a, e)

    jax.tree.map(check, actual, expected)
