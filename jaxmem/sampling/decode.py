"""One step of KV-cached decoding, and `generate`, which runs it in a `while_loop`."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import chex
import jax
import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, Bool, Float, Int

from jaxmem.batching import in_any, take
from jaxmem.models.decoder import Decoder
from jaxmem.models.fast_weights import Delta, in_layers
from jaxmem.models.forward import Cache, empty_cache, forward
from jaxmem.sampling.constraints import Constraint
from jaxmem.sampling.flow import Guide, guided_token
from jaxmem.sampling.sampler import GREEDY, Sampler
from jaxmem.tokens import Tokens, join

X = TypeVar("X")
_MOST_CHUNKS = 4
_LEAST_CHUNK, _LEAST_IN_INT8 = 32, 512  # with fewer tokens, the weights take most of a pass


class Generation(NamedTuple):
    """Sampled tokens, with their log-probabilities."""

    tokens: Tokens
    """[rows, max_tokens], with the token that ended each row."""
    log_probs: Float[Array, "rows max_tokens"]
    """Of each token, under the constraint and the sampler. 0 for forced tokens and padding."""
    chosen: Bool[Array, "rows max_tokens"]
    """Where the model had a choice: the tokens that a policy gradient should reach."""


class Policy(NamedTuple):
    """All that decides a row's next token, besides the tokens before it."""

    model: Decoder
    fast_weights: Delta
    keys: Array
    """One for each row."""
    constraint: Constraint
    sampler: Sampler = GREEDY
    prefix: Cache | None = None
    guide: Guide | None = None


class DecodeState(NamedTuple):
    """The carry of the decoding loop."""

    step: Int[Array, ""]
    """Tokens drawn so far."""
    cache: Cache | None
    states: Any
    """The constraint's, for each row."""
    active: Bool[Array, "rows"]

    @classmethod
    def start(
        cls, constraint: Constraint, prompts: Tokens, cache: Cache | None = None
    ) -> "DecodeState":
        return cls(jnp.int32(0), cache, jax.vmap(constraint.start)(prompts), prompts.mask.any(1))


def decode_step(
    policy: Policy, state: DecodeState, tokens: Tokens, start: Int[Array, ""] | int
) -> tuple[DecodeState, Generation]:
    """Reads tokens into the cache, and draws the next token of each row.

    Args:
        policy: θ₀, Δ, a key for each row, the constraint and the sampler.
        state: from `DecodeState.start`, or from the previous step.
        tokens: the prompts or the last tokens drawn, [rows, time]. With a guide, the same rows in
            the guide's context follow them.
        start: the cache slot of the first column of `tokens`.

    Returns:
        The next state, and a `Generation` whose arrays have the shape [rows]. It is zero in rows
            that had already finished.
    """
    cache, hidden = _read(policy, state.cache, tokens, start)
    return _draw(policy, state._replace(cache=cache), hidden)


def _read(
    policy: Policy, cache: Cache | None, tokens: Tokens, start: Int[Array, ""] | int
) -> tuple[Cache, Float[Array, "rows width"]]:
    """The cache with the tokens in it, and the state at each row's last one."""
    after = forward(
        policy.model, tokens, policy.fast_weights, prefix=policy.prefix, cache=cache, start=start
    )
    if tokens.width == 1:
        return after.cache, after.hidden[:, 0]
    last = jnp.where(tokens.mask, jnp.arange(tokens.width), 0).max(1)
    return after.cache, after.hidden[jnp.arange(len(last)), last]


def _read_prompts(policy: Policy, prompts: Tokens) -> tuple[Cache, Float[Array, "rows width"]]:
    """`_read`, from an empty cache. A CPU would pay for each token of padding, so it reads a chunk
    of columns at a time, and stops at the end of the longest prompt."""
    model, (rows, width) = policy.model, prompts.ids.shape
    least = _LEAST_IN_INT8 if model.dtype_name == "int8" else _LEAST_CHUNK
    size = max(-(-width // _MOST_CHUNKS), -(-least // max(rows, 1)), 2)
    if 2 * size > width or jax.default_backend() != "cpu":
        return _read(policy, None, prompts, 0)
    prompts = join(prompts.pack(), Tokens.empty(-width % size))
    runs = model.runs_for(in_layers(policy.fast_weights))

    def read_chunk(carry: tuple[Array, Cache, Array]) -> tuple[Array, Cache, Array]:
        start, cache, hidden = carry
        chunk = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, size, 1), prompts)
        cache, last = _read(policy, cache, chunk, start)
        return start + size, cache, jnp.where(chunk.mask[:, :1], last, hidden)

    def unread(carry: tuple[Array, Cache, Array]) -> Array:
        return in_any((carry[0] < prompts.length).any())

    cache = empty_cache(runs, rows, prompts.width, policy.prefix)
    hidden = jnp.zeros((rows, model.config.width), model.memory_dtype)
    return _while_squeezed(unread, read_chunk, (jnp.int32(0), cache, hidden))[1:]


def _draw(
    policy: Policy, state: DecodeState, hidden: Float[Array, "rows width"]
) -> tuple[DecodeState, Generation]:
    model, _, keys, constraint, sampler, _, guide = policy

    def choose(key: Array, logits: Array, at: Any) -> tuple[Array, Array, Array]:
        allowed = constraint.allowed(at)
        prior, *posterior = jnp.where(allowed, logits, -jnp.inf)
        if guide is not None:
            return *guided_token(prior, posterior[0], guide.top_p), allowed.sum() > 1
        return *sampler.draw(jax.random.fold_in(key, state.step), prior), allowed.sum() > 1

    logits = rearrange(model.unembed_step(hidden), "(contexts r) v -> r contexts v", r=len(keys))
    ids, log_probs, chosen = jax.vmap(choose)(keys, logits, state.states)
    drawn = Generation(Tokens(ids, state.active), log_probs, chosen)
    drawn = jax.tree.map(lambda x: jnp.where(state.active, x, jnp.zeros_like(x)), drawn)
    states = jax.vmap(constraint.advance)(state.states, ids)
    active = state.active & ~jax.vmap(constraint.finished)(states)
    return DecodeState(state.step + 1, state.cache, states, active), drawn


def _while_squeezed(condition: Callable[[X], Array], body: Callable[[X], X], start: X) -> X:
    """`while_loop`, carrying no axis of length 1: XLA would copy one row's cache at each step."""

    def restored(carry: X) -> X:
        return jax.tree.map(lambda x, like: x.reshape(like.shape), carry, start)

    squeezed = partial(jax.tree.map, jnp.squeeze)
    end = jax.lax.while_loop(
        lambda x: condition(restored(x)), lambda x: squeezed(body(restored(x))), squeezed(start)
    )
    return restored(end)


@jax.jit
def prefill(model: Decoder, prefix: Tokens, fast_weights: Delta | None = None) -> Cache:
    """Computes the cache of a prefix that many prompts share.

    Args:
        model: θ₀.
        prefix: one sequence, [time].
        fast_weights: Δ. The cache is valid under this Δ only.

    Returns:
        A cache of one row, for the `prefix` of `generate`.
    """
    chex.assert_rank(prefix.ids, 1)
    return forward(model, take(prefix, None), in_layers(fast_weights or {})).cache


@partial(jax.jit, static_argnames="max_tokens")
def generate(
    model: Decoder,
    prompts: Tokens,
    key: Array,
    *,
    max_tokens: int,
    constraint: Constraint,
    sampler: Sampler = GREEDY,
    fast_weights: Delta | None = None,
    prefix: Cache | None = None,
    guide: Guide | None = None,
) -> Generation:
    """Continues each prompt under one Δ, until every row has finished or has `max_tokens`.

    For a Δ per episode, `vmap` this function. Nothing is differentiated here:
    `jaxmem.sampling.score.score` gives the same log-probabilities with gradients.

    Args:
        model: θ₀.
        prompts: [rows, time]. An empty one is padding and generates nothing.
        key: one key, or one for each row, which makes a row independent of its place in the batch.
        max_tokens: the most tokens to generate for a row. It is static under `jit`.
        constraint: which tokens are allowed and when a row ends, such as `StopAt`.
        sampler: how to draw among the allowed tokens.
        fast_weights: Δ, or what `open_gate` makes of it for these rows. None is no change.
        prefix: the `prefill` of tokens that come before every prompt.
        guide: choose each token by its flow, in place of the sampler.

    Returns:
        The new `tokens`, their `log_probs`, and where the model had a choice (`chosen`), each of
            shape [rows, max_tokens].
    """
    chex.assert_rank(prompts.ids, 2)
    prompts = prompts if prompts.width else Tokens.empty(len(prompts.ids), 1)
    model, delta, prefix = jax.lax.stop_gradient((model, fast_weights or {}, prefix))
    if not jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.wrap_key_data(key)
    rows = jnp.arange(len(prompts.ids))
    keys = key if key.ndim else jax.vmap(partial(jax.random.fold_in, key))(rows)
    policy = Policy(model, delta, keys, constraint, sampler, prefix, guide)
    contexts = [prompts] if guide is None else [prompts, guide.prompts]
    cache, hidden = _read_prompts(policy, jax.tree.map(lambda *xs: jnp.concatenate(xs), *contexts))
    start = DecodeState.start(constraint, prompts, cache.grow(max_tokens))

    def decode(carry: tuple[DecodeState, Generation]) -> tuple[DecodeState, Generation]:
        state, output = carry
        step = state.step
        fed = jax.tree.map(
            lambda x: jnp.tile(x[:, step - 1, None], (len(contexts), 1)), output.tokens
        )
        state, drawn = decode_step(policy, state, fed, cache.mask.shape[1] + step - 1)
        return state, jax.tree.map(lambda all_, x: all_.at[:, step].set(x), output, drawn)

    def unfinished(carry: tuple[DecodeState, Generation]) -> Array:
        # With a condition of its own for each episode, `vmap` would copy the cache at every step.
        state, _ = carry
        return (state.step < max_tokens) & in_any(state.active.any())

    state, first = _draw(policy, start, hidden)
    output = jax.tree.map(lambda x: jnp.pad(x[:, None], [(0, 0), (0, max_tokens - 1)]), first)
    return _while_squeezed(unfinished, decode, (state, output))[1]
