"""`check_rule`: tests a write rule of your own on a small random model, in float64."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxmem.batching import take
from jaxmem.memory.chain import quiz, write_all
from jaxmem.memory.rows import Rows, WriteBatch
from jaxmem.memory.rule import WriteRule, empty_memory
from jaxmem.memory.unrolling import EXACT, Unrolling
from jaxmem.models.config_json import decoder_config
from jaxmem.models.decoder import Decoder, random_model
from jaxmem.tokens import Tokens

_CONFIG = {
    "model_type": "llama",
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 2,
}
_ROWS, _WIDTH, _ANSWER = 4, 8, 2  # two writes of two rows
_STEP = 1e-6  # of finite differences


class _Differentiated(NamedTuple):
    """All that an outer gradient can reach."""

    model: Decoder
    parameters: Any
    weights: Float[Array, "rows"]


def _lesson(rows: int, seed: int) -> WriteBatch:
    ids = np.random.default_rng(seed).integers(4, 64, (rows, _WIDTH), np.int32)
    tokens = Tokens(jnp.asarray(ids), jnp.ones(ids.shape, bool))
    targets = tokens.mask & (jnp.arange(_WIDTH) >= _WIDTH - _ANSWER)
    groups = jnp.arange(rows, dtype=jnp.int32) // 2
    return WriteBatch(Tokens.of([1, 2, 3]), Rows(tokens, targets, groups, jnp.ones(rows)), _ANSWER)


def _loss(
    rule: WriteRule, unrolling: Unrolling, at: _Differentiated, lesson: WriteBatch
) -> tuple[Array, Array]:
    """Of asking what was written, and whether any write was rejected."""
    written = lesson.weighted(at.weights)
    memory, reports = write_all(rule, at.model, at.parameters, written, _ROWS // 2, unrolling)
    return quiz(at.model, memory.fast_weights, lesson).loss, reports.rejected.any()


def _floats(tree: Any) -> np.ndarray:
    leaves = (np.ravel(x) for x in jax.tree.leaves(tree) if x.dtype == np.float64)
    return np.concatenate([np.zeros(0), *leaves])


def _check(condition: bool | np.bool_, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def _direction(rule: WriteRule, at: _Differentiated, field: str) -> _Differentiated:
    """Random in one field. Parameters that are not `learnable` may be ids, and so stay."""
    rng = np.random.default_rng(0)

    def draw(path: Any, x: Array) -> np.ndarray:
        top, name = [*(getattr(entry, "name", None) for entry in path), None][:2]
        moves = top != "parameters" or name in getattr(rule, "learnable", (name,))
        if top == field and moves and x.dtype == np.float64:
            return rng.normal(size=x.shape) * (np.abs(x).mean() or 1)
        return np.zeros(x.shape, x.dtype)

    return jax.tree.map_with_path(draw, at)


def _moved(at: _Differentiated, direction: _Differentiated, step: float) -> _Differentiated:
    return jax.tree.map(lambda x, d: x + step * d if x.dtype == np.float64 else x, at, direction)


def check_rule(rule: WriteRule, *, layers: int = 2, tolerance: float = 1e-4) -> dict[str, float]:
    """Checks that a rule is right under `jit`, `vmap` and `grad`. It does not measure recall.

    It checks the types of the results, a write with no rows, that padding changes nothing, the
    exact gradient against finite differences, a batch against its single episodes, and that
    truncated and first-order gradients are finite and leave the loss as it is.

    Args:
        rule: the write rule. It must compute in `model.memory_dtype`.
        layers: the depth of the model, which has a width of 32.
        tolerance: the largest relative error.

    Returns:
        The relative error of the gradient for the `model`, the rule's `parameters` and the rows'
            `weights`.

    Raises:
        AssertionError: with the first check that fails.
        InputError: if a result has the wrong type, or a gradient is not given to `unrolling.inner`.
    """
    with jax.enable_x64(True):
        config, key = decoder_config(_CONFIG | {"num_hidden_layers": layers}), jax.random.key(0)
        model, lesson = random_model(config, key, jnp.float64), _lesson(_ROWS, 0)
        params = jax.tree.map(jnp.asarray, rule.prepare(model, _lesson(128, 1), key))
        at = _Differentiated(model, params, jnp.ones(_ROWS))

        def gradient_under(unrolling: Unrolling) -> Any:
            loss = partial(_loss, rule, unrolling)
            return jax.jit(jax.value_and_grad(loss, has_aux=True, allow_int=True))

        def close(x: Any, y: Any) -> np.bool_:
            return np.abs(_floats(x) - _floats(y)).max() <= tolerance * np.abs(_floats(y)).max()

        exact = gradient_under(EXACT)
        (loss, rejected), gradient = exact(at, lesson)
        _check(not rejected, "A write is not finite.")
        _check(np.isfinite(_floats(gradient)).all(), "The exact gradient is not finite.")

        def first(count: int, of: WriteBatch = lesson) -> WriteBatch:
            return of.replace(rows=of.rows.where(jnp.arange(_ROWS) < count))

        empty = empty_memory(rule, model, params).with_room(_ROWS, _ROWS * _ANSWER)
        nothing = jax.jit(rule.write, static_argnums=4)(model, params, empty, first(0), EXACT)
        _check(
            np.isfinite(_floats(nothing)).all(),
            "A write with no rows is not finite. Under vmap, such a write is run and discarded.",
        )
        ids = lesson.rows.tokens.ids
        refilled = lesson.rows._replace(tokens=lesson.rows.tokens._replace(ids=ids.at[-1].set(5)))
        one, other = (
            exact(at, first(_ROWS - 1, x)) for x in (lesson, lesson.replace(rows=refilled))
        )
        _check(close(one, other), "The tokens of a padding row change the result.")

        errors = {}
        for field in at._fields:
            direction = _direction(rule, at, field)
            up, down = (exact(_moved(at, direction, x), lesson)[0][0] for x in (_STEP, -_STEP))
            found, expected = _floats(gradient) @ _floats(direction), (up - down) / (2 * _STEP)
            errors[field] = float(abs(found - expected) / (abs(expected) + 1e-4))
            _check(
                errors[field] <= tolerance,
                f"The gradient for the {field} is {found:.6g} in a random direction, but finite "
                f"differences give {expected:.6g}. Look for a stop_gradient, or for float32.",
            )

        members = [lesson, first(1)]
        group = jax.vmap(exact, (None, 0))(at, jax.tree.map(lambda *x: jnp.stack(x), *members))
        for number, member in enumerate(members):
            _check(
                close(take(group, number), exact(at, member)),
                "Under vmap, an episode's loss or gradient differs from what it is alone.",
            )

        for unrolling in (Unrolling("truncated"), Unrolling("first_order")):
            (value, _), gradient = gradient_under(unrolling)(at, lesson)
            _check(close(value, loss), f"{unrolling.mode} changes the loss.")
            _check(np.isfinite(_floats(gradient)).all(), f"{unrolling.mode} is not finite.")
        return errors
