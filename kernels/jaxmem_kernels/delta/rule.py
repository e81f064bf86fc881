"""The gated delta rule for any number of heads, and the states that it passes through."""

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxmem_kernels.choice import Implementation, Problem, chosen, kernels_for
from jaxmem_kernels.delta.chunked import chunked
from jaxmem_kernels.delta.reference import Steps, recurrence
from jaxmem_kernels.kernel import Kernels
from jaxmem_kernels.tuning import Trial

_FORGETS_ALL = -1e4  # stands for −∞, which a mask's zero would turn into NaN


def gated_delta_rule(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    log_decays: jax.Array | None = None,
    strengths: jax.Array | None = None,
    state: jax.Array | None = None,
    *,
    erase: bool = True,
    implementation: Implementation = "auto",
) -> tuple[jax.Array, jax.Array]:
    """S ← α (I − β k kᵀ) S + β k vᵀ at each token, and o = Sᵀ q.

    A token with α = 1 and β = 0 leaves S as it was.

    Args:
        queries: [..., time, heads, key width]. Neither they nor the keys are scaled here.
        keys: the same shape. Erasing is stable for keys of length 1 or less.
        values: [..., time, heads, value width].
        log_decays: log α ≤ 0, [..., time, heads]. None is the ungated rule. −∞ clears the state.
        strengths: β, [..., time, heads]. None is 1.
        state: S at the start, [..., heads, key width, value width]. None is 0.
        erase: False leaves out −β k kᵀ, which gives additive linear attention.
        implementation: `auto`, `xla`, `tpu` or `gpu`: see `using`.

    Returns:
        Every o, in the shape of `values`, and the last S. Both are in at least float32.
    """
    *rows, time, heads, _ = _check(queries, keys, values, log_decays, strengths, state)
    given = [x for x in (queries, keys, values, log_decays, strengths, state) if x is not None]
    dtype, sides = jnp.result_type(*given, jnp.float32), (keys.shape[-1], values.shape[-1])
    state = jnp.asarray(jnp.zeros((*rows, heads, *sides)) if state is None else state, dtype)
    if not (values.size and state.size):
        return jnp.zeros(values.shape, dtype), state

    def by_time(x: jax.Array) -> jax.Array:
        return (
            jnp.moveaxis(x, len(rows), 0).reshape(time, math.prod(rows) * heads, -1).astype(dtype)
        )

    ones = jnp.ones(keys.shape[:-1], dtype)
    log_decays = 0 * ones if log_decays is None else jnp.maximum(log_decays, _FORGETS_ALL)
    strengths = ones if strengths is None else strengths
    steps = Steps(*map(by_time, (queries, keys, values, log_decays, strengths)))
    problem, trial = Problem.of_delta_rule(time, *sides), _trial(time, steps.keys.shape[1], *sides)
    if implementation == "auto" and (time == 1 or dtype != jnp.float32):
        implementation = "xla"
    kernels = kernels_for(chosen(problem, implementation, trial, steps.keys))
    if kernels is not None and dtype != jnp.float32:
        raise ValueError(f"The kernels take float32 or bfloat16, not {dtype}.")
    run: Any = recurrence if time == 1 else partial(_by_kernel, kernels) if kernels else chunked
    outputs, last = run(steps, state.reshape(-1, *sides), erase)
    outputs = jnp.moveaxis(outputs.reshape(time, *rows, heads, -1), 0, len(rows))
    return outputs, last.reshape(state.shape)


def delta_states(
    keys: jax.Array,
    values: jax.Array,
    log_decays: jax.Array | None = None,
    strengths: jax.Array | None = None,
    state: jax.Array | None = None,
    *,
    times: Sequence[int],
    erase: bool = True,
    implementation: Implementation = "auto",
) -> jax.Array:
    """The states that `gated_delta_rule` passes through at some times. No other is kept.

    Args:
        keys: [..., time, heads, key width].
        values: [..., time, heads, value width].
        log_decays: log α, [..., time, heads]. None is 0.
        strengths: β, [..., time, heads]. None is 1.
        state: S at the start. None is 0.
        times: numbers of tokens, in order.
        erase: False gives additive linear attention.
        implementation: `auto`, `xla`, `tpu` or `gpu`: see `using`.

    Returns:
        S after each, [times, ..., heads, key width, value width].
    """
    time, edges = _check(keys, keys, values, log_decays, strengths, state)[-3], [0, *times]
    if len(edges) < 2 or edges != sorted(edges) or edges[-1] > time:
        raise ValueError(f"times must be in order, and from 0 to {time}, not {edges[1:]}.")
    rule, states = partial(gated_delta_rule, erase=erase, implementation=implementation), []
    for start, stop in itertools.pairwise(edges):
        cut = partial(jax.lax.slice_in_dim, start_index=start, limit_index=stop, axis=keys.ndim - 3)
        k, v, decays, betas = jax.tree.map(cut, (keys, values, log_decays, strengths))
        _, state = rule(k, k, v, decays, betas, state)
        states.append(state)
    return jnp.stack(states)


def _trial(time: int, heads: int, key_width: int, value_width: int) -> Trial:
    def rule(keys: jax.Array, values: jax.Array, gates: jax.Array) -> tuple[jax.Array, jax.Array]:
        unit = keys / jnp.linalg.norm(keys, axis=-1, keepdims=True)
        return gated_delta_rule(unit, unit, values, -0.1 * gates**2, jax.nn.sigmoid(gates))

    each = ((key_width,), (value_width,), ())
    return Trial(rule, [jax.ShapeDtypeStruct((time, heads, *x), jnp.float32) for x in each])


def _check(queries: Any, keys: Any, values: Any, *optional: Any) -> tuple[int, ...]:
    if keys.ndim < 3 or values.ndim < 3:
        raise ValueError(f"Keys and values must be [..., time, heads, width], not {keys.shape}.")
    tokens, width = keys.shape[:-1], values.shape[-1]
    expected = {"queries": keys.shape, "values": (*tokens, width)}
    expected |= {"log_decays": tokens, "strengths": tokens}
    expected |= {"state": (*tokens[:-2], *keys.shape[-2:], width)}
    for (name, shape), x in zip(expected.items(), (queries, values, *optional), strict=True):
        if x is not None and jnp.shape(x) != shape:
            raise ValueError(f"With keys {keys.shape}, {name} must be {shape}, not {jnp.shape(x)}.")
    return keys.shape


@partial(jax.custom_vjp, nondiff_argnums=(0, 3))
def _by_kernel(
    kernels: Kernels, steps: Steps, state: jax.Array, erase: bool
) -> tuple[jax.Array, jax.Array]:
    @jax.custom_batching.custom_vmap
    def call(steps: Steps, state: jax.Array) -> Any:
        return kernels.delta_rule(steps, state, erase)

    @call.def_vmap
    def _as_more_heads(size: int, batched: list[Any], steps: Steps, state: jax.Array) -> Any:
        def merged(x: jax.Array, axis: int) -> jax.Array:
            each = jnp.moveaxis(jnp.broadcast_to(x, (size, *x.shape[-3:])), 0, axis)
            return jax.lax.collapse(each, axis, axis + 2)

        outputs, last = call(Steps(*(merged(x, 1) for x in steps)), merged(state, 0))
        outputs = outputs.reshape(len(outputs), size, -1, outputs.shape[2]).swapaxes(0, 1)
        return (outputs, last.reshape(size, -1, *last.shape[1:])), (True, True)

    return call(steps, state)


def _forward(kernels: Kernels, steps: Steps, state: jax.Array, erase: bool) -> Any:
    return _by_kernel(kernels, steps, state, erase), (steps, state)


def _backward(kernels: Kernels, erase: bool, inputs: Any, cotangents: Any) -> Any:
    """In XLA, which has gradients of every order."""
    return jax.vjp(partial(chunked, erase=erase), *inputs)[1](cotangents)


_by_kernel.defvjp(_forward, _backward)
