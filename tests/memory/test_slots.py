import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxmem.memory import ridge
from jaxmem.models.fast_weights import LowRank
from tests.helpers import assert_close, stack

INPUTS, OUTPUTS, SLOTS = 40, 10, 36


@pytest.fixture(scope="module")
def written():
    """Twelve writes of three keys each, and the same in dense float64."""
    rng = np.random.default_rng(0)
    generic = rng.normal(size=(200, INPUTS))
    start = generic.T @ generic
    moment, delta = start.copy(), np.zeros((INPUTS, OUTPUTS))
    memory = LowRank(jnp.zeros((INPUTS, SLOTS)), jnp.zeros((SLOTS, OUTPUTS)))
    keep, prior = jnp.array([True, False, True, True]), jnp.asarray(np.linalg.inv(start))
    for write in range(12):
        keys = 3 * rng.normal(size=(4, INPUTS)) * np.asarray(keep)[:, None]
        values = rng.normal(size=(4, OUTPUTS))
        directions = ridge.write_directions(prior @ keys.T, memory.a, jnp.asarray(keys), 5.0)
        memory = ridge.append(memory, 3 * write, directions.change(values), keep)
        delta += np.linalg.solve(moment + keys.T @ keys, keys.T) @ values
        moment += 5 * keys.T @ keys
    return memory, start, moment, delta


def test_the_slots_hold_both_delta_and_the_moment(written):
    (u, b), start, moment, delta = written
    assert_close(u @ b, delta, 1e-5)
    assert_close(np.linalg.inv(start) - u @ u.T, np.linalg.inv(moment), 1e-5)


def test_compression_keeps_delta_whole_while_its_rank_fits(written):
    memory, _, _, delta = written
    u, b = ridge.compress(memory, OUTPUTS)
    assert not u[:, OUTPUTS:].any() and not b[OUTPUTS:].any()
    assert_close(u @ b, delta)


def test_deeper_compression_loses_no_more_than_the_largest_dropped_direction(written):
    memory, start, moment, delta = written
    u, b = (np.asarray(x, np.float64) for x in ridge.compress(memory, 6))
    error = np.linalg.norm(np.linalg.cholesky(start).T @ (u @ b - delta), 2)
    assert 0 < error <= np.linalg.svd(memory.b, compute_uv=False)[6]
    # The moment that the slots now stand for lies between the first and the true one.
    implied = np.linalg.inv(np.linalg.inv(start) - u @ u.T)
    assert np.linalg.eigvalsh(implied - start).min() > -1e-2
    assert np.linalg.eigvalsh(moment - implied).min() > -1e-2


def test_a_group_makes_no_batched_lapack_call_which_could_deadlock(written):
    def loss(keys, memory):
        memory = ridge.compress(memory, 6)
        return ridge.write_directions(keys.T, memory.a, keys, 5.0).change(keys @ memory.a).b.sum()

    group = jnp.ones((7, 4, INPUTS)), stack([written[0]] * 7)
    text = jax.jit(jax.vmap(jax.grad(loss, (0, 1)))).lower(*group).as_text()
    calls = re.findall(r"custom_call @lapack.*", text)
    assert (calls or jax.default_backend() != "cpu") and not any("<7x" in call for call in calls)
