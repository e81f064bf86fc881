from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmem
from jaxmem.models.sharding import over_mesh
from jaxmem_kernels import delta_states, gated_delta_rule, using
from jaxmem_kernels.delta.reference import Steps, recurrence
from jaxmem_kernels.tpu import Tpu
from tests.helpers import assert_close

slow = partial(pytest.param, marks=pytest.mark.slow)


def operands(rows, time, key_width, value_width, heads=2):
    """Queries, keys, values, log-decays, strengths and a state."""
    rng = np.random.default_rng(0)
    q, k = rng.normal(size=(2, *rows, time, heads, key_width))
    k /= np.linalg.norm(k, axis=-1, keepdims=True)
    v, state = (
        rng.normal(size=(*rows, *x, value_width)) for x in ((time, heads), (heads, key_width))
    )
    log_decays, strengths = -rng.exponential(0.03, k.shape[:-1]), rng.uniform(size=k.shape[:-1])
    return [x.astype(np.float32) for x in (q, k, v, log_decays, strengths, state)]


def in_float64(*arrays, erase=True):
    """The outputs and every state, with the transition as a whole matrix."""
    q, k, v, log_decays, strengths, state = (np.asarray(x).astype(np.float64) for x in arrays)
    states = [state]
    for t in range(k.shape[-3]):
        key, beta = k[..., t, :, :, None], strengths[..., t, :, None, None]
        kept = np.exp(log_decays[..., t, :, None, None]) * (
            np.eye(k.shape[-1]) - erase * beta * key @ key.mT
        )
        states.append(kept @ states[-1] + beta * key @ v[..., t, :, None, :])
    return np.einsum("t...hkv,...thk->...thv", states[1:], q), np.stack(states)


def check(implementation, arrays, erase=True):
    outputs, states = in_float64(*arrays, erase=erase)
    got = jax.jit(partial(gated_delta_rule, erase=erase, implementation=implementation))(*arrays)
    assert [x.dtype for x in got] == [jnp.float32] * 2
    assert_close(got, (outputs, states[-1]), 1e-5)


@pytest.mark.parametrize("erase", [True, False])
@pytest.mark.parametrize("time", [1, 7, 150])
def test_xla_matches_float64(time, erase):
    check("xla", operands((3,), time, 12, 20), erase)


@pytest.mark.parametrize(
    ("size", "erase"),
    [((140, 12, 20), True), slow((140, 12, 20), False), slow((130, 128, 128), True)],
    ids=str,
)
def test_the_kernels_match_float64(kernels, size, erase):
    check(kernels, operands((), *size), erase)


def hard_operands():
    """One key throughout at full strength, a cleared state, and a slow decay after a fast one."""
    q, k, v, log_decays, strengths, state = operands((), 70, 8, 8)
    log_decays[[3, 40]] = -3000, -np.inf
    return q, k[[0] * 70], v, log_decays, np.ones_like(strengths), state


def test_repeated_keys_and_extreme_decays_lose_no_precision():
    check("xla", hard_operands())


@pytest.mark.slow
def test_the_kernels_take_hard_operands_and_bfloat16(kernels):
    check(kernels, hard_operands())
    check(kernels, [jnp.asarray(x, jnp.bfloat16) for x in operands((), 70, 8, 8)])


def test_with_no_gates_the_additive_rule_is_causal_linear_attention():
    q, k, v, *_ = operands((), 40, 8, 6, heads=1)
    outputs, [state] = gated_delta_rule(q, k, v, erase=False)
    q, k, v = q[:, 0], k[:, 0], v[:, 0]
    assert_close((outputs[:, 0], state), (np.tril(q @ k.T) @ v, k.T @ v), 1e-5)


def test_the_ungated_rule_overwrites_a_keys_value():
    keys, values = np.eye(2)[[0, 1, 0], None], np.reshape([1.0, 2, 5], (3, 1, 1))
    assert gated_delta_rule(keys, keys, values)[1].tolist() == [[[5], [2]]]


def test_states_come_at_the_chosen_times_and_no_others_are_held():
    arrays, times = operands((2,), 90, 8, 6), [0, 1, 37, 37, 90]
    states = jax.jit(partial(delta_states, times=times))(*arrays[1:])
    assert_close(states, in_float64(*arrays)[1][times], 1e-5)

    long = jax.ShapeDtypeStruct((8192, 1, 128), jnp.float32)
    program = jax.jit(partial(delta_states, times=[128, 8192])).lower(long, long).compile()
    assert program.memory_analysis().temp_size_in_bytes < 4 * 8192 * 128**2 / 20


def loss_of(rule):
    return lambda *arrays: sum(jnp.sin(x).sum() for x in rule(*arrays))


def test_every_gradient_matches_the_recurrences():
    def naive(q, k, v, log_decays, strengths, state):
        return recurrence(Steps(q, k, v, log_decays[..., None], strengths[..., None]), state, True)

    arrays = operands((), 50, 8, 6)
    arrays[3][20, 0] = -np.inf
    ours, expected = (
        jax.jit(jax.grad(loss_of(rule), range(6)))(*arrays) for rule in (gated_delta_rule, naive)
    )
    assert_close(ours, expected)


@pytest.mark.slow
def test_the_kernels_work_under_vmap_scan_and_second_order_grad(kernels):
    *arrays, state = operands((2, 2), 5, 4, 4)

    def curvature(implementation):
        def episode(arrays, state):
            def step(state, x):
                return gated_delta_rule(*x, state, implementation=implementation)[::-1]

            return jax.lax.scan(step, state, arrays)

        slope = jax.grad(loss_of(jax.vmap(episode, (0, None))), (0, 1))
        return jax.jit(jax.grad(lambda *x: (slope(*x)[1] ** 2).sum(), (0, 1)))(arrays, state[0, 0])

    assert_close(curvature(kernels), curvature("xla"))


@pytest.mark.slow
def test_a_hybrid_model_calls_the_kernel_under_shard_map(hybrid):
    calls = []

    class Counting(Tpu):
        def delta_rule(self, *operands):
            calls.append(1)
            return super().delta_rule(*operands)

    model, ids = jaxmem.load_model(hybrid, "float32"), np.arange(24).reshape(2, 1, 12)
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:1], (1, 1)), ("data", "model"))
    with using(Counting(interpret=True)):
        logits = jax.jit(partial(over_mesh, jaxmem.logits, mesh))(model, ids)
    assert calls
    assert_close(logits[:, 0], jaxmem.logits(model, ids[:, 0]))


def traced(implementation, sharding=None):
    """At the size of a Qwen3-Next layer."""
    array = partial(jax.ShapeDtypeStruct, dtype=jnp.float32, sharding=sharding)
    shapes = [(2048, 32, 128)] * 3 + [(2048, 32)] * 2 + [(32, 128, 128)]
    rule = jax.jit(jax.vmap(partial(gated_delta_rule, implementation=implementation)))
    return rule.trace(*(array((2, *shape)) for shape in shapes))


def test_real_shapes_lower(platform):
    target, call = {"tpu": ("tpu", "tpu_custom_call"), "gpu": ("cuda", "mosaic_gpu")}[platform]
    text = traced(platform).lower(lowering_platforms=(target,)).as_text()
    assert call in text and "while" not in text


@pytest.mark.cuda_compiler
def test_the_cuda_compiler_takes_real_shapes(h100):
    assert "mosaic_gpu" in traced("gpu", h100).lower().compile().as_text()


@pytest.mark.libtpu
@pytest.mark.parametrize("chip", ["v5e", "v6e"])
def test_the_tpu_compiler_takes_real_shapes(chip):
    from jax.experimental import topologies

    device = topologies.get_topology_desc(f"{chip}:2x2", platform="tpu").devices[0]
    program = traced("tpu", jax.sharding.SingleDeviceSharding(device))
    assert "tpu_custom_call" in program.lower().compile().as_text()


def test_shapes_and_times_that_do_not_fit_are_named():
    q, k, v, log_decays, *_ = operands((), 5, 4, 4)
    with pytest.raises(ValueError, match=r"log_decays must be \(5, 2\)"):
        gated_delta_rule(q, k, v, log_decays[0])
    for times in ([], [6], [3, 2], [-1]):
        with pytest.raises(ValueError, match="from 0 to 5"):
            delta_states(k, v, times=times)
