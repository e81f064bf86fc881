import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmem
from jaxmem.models.adapter import Adapter
from jaxmem.models.fast_weights import LowRank, Site
from tests.helpers import assert_close

KEY = jax.random.key(0)
W = np.random.default_rng(0).normal(size=(12, 9))
IDS = np.array([[5, 300, 41, 77]])


def part(w, which):
    u, values, vt = np.linalg.svd(w, full_matrices=False)
    return (u * values)[:, which] @ vt[which]


def product(adapter):
    a, b = adapter.factors(jnp.asarray(W, jnp.float32), KEY)
    return a @ b


def test_each_start_is_its_part_of_the_matrix():
    principal = part(W, slice(3))
    small = [abs(x) <= np.quantile(abs(x), 0.2) for x in (W, principal)]
    assert not product(Adapter("lora", 3)).any()
    assert_close(product(Adapter("pissa", 3)), principal)
    assert_close(product(Adapter("milora", 3)), part(W, slice(-3, None)))
    assert_close(product(Adapter("geora", 3)), part(W * (small[0] | small[1]), slice(3)))
    assert_close(product(Adapter("geora", 3, sparsity=1)), principal)


@pytest.mark.parametrize("start", ["lora", "pissa", "milora", "geora"])
def test_every_adapter_starts_as_the_base_model_in_either_type(start, model):
    adapter = Adapter(start, 4, projections=("k", "down"))
    factors = adapter.init(model, KEY)
    for base in (model, jax.tree.map(lambda x: x.astype(jnp.bfloat16), model)):
        assert jax.tree.all(
            jax.tree.map(jnp.array_equal, adapter.merged(base, factors, factors), base)
        )


@pytest.mark.parametrize(("scan_layers", "top"), [(True, 0), (True, 2), (False, 2)])
def test_a_trained_adapter_acts_as_fast_weights_of_twice_its_rank(checkpoint, scan_layers, top):
    model = jaxmem.load_model(checkpoint, "float32", scan_layers=scan_layers)
    adapter = Adapter("pissa", 2, 3.0, projections=("v", "up"), top_layers=top)
    start, rng = adapter.init(model, KEY), np.random.default_rng(0)
    now = jax.tree.map(lambda x: x + rng.normal(0, 0.2, x.shape).astype(np.float32), start)
    delta = {
        Site(3 + layer, name): LowRank(
            jnp.hstack([now[name].a[layer], start[name].a[layer]]),
            1.5 * jnp.vstack([now[name].b[layer], -start[name].b[layer]]),
        )
        for name in start
        for layer in range(-(top or 3), 0)
    }
    merged = adapter.merged(model, now, start)
    assert_close(jaxmem.logits(merged, IDS), jaxmem.logits(model, IDS, delta))
    assert len(model.runs) == (1 if scan_layers else 3)


def test_a_rank_above_a_projections_size_is_refused(model):
    with pytest.raises(jaxmem.InputError, match="at most 16, the size of the projection k"):
        Adapter(rank=17).init(model, KEY)
    with pytest.raises(jaxmem.InputError, match="top_layers must be at most 3"):
        Adapter(top_layers=4).init(model, KEY)
