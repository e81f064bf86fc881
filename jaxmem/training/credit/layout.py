"""Converts between a trajectory's tokens by kind and one row in sampling order."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxmem.rollout.replay import KINDS

ByKind = Mapping[str, Any]
"""[steps, rows, time, ...] for what a step samples, and [rows, time, ...] for `answer`."""


def in_order(values: ByKind, xp: Any = jnp) -> Any:
    """[places, ...], padding included. `xp` may be numpy."""
    of_steps = [values[kind] for kind in KINDS if kind in values and kind != "answer"]
    parts = [x.reshape(len(x), -1, *x.shape[3:]) for x in of_steps]
    parts = [xp.concatenate(parts, 1)] if parts else []
    parts += [values["answer"]] if "answer" in values else []
    return xp.concatenate([x.reshape(-1, *x.shape[2:]) for x in parts])


def by_kind(packed: Float[Array, "tokens"], chosen: Mapping[str, Bool[Array, "..."]]) -> ByKind:
    """Scatters a row to the chosen tokens. Tokens past its end get its last value."""
    kinds: list[str] = [kind for kind in KINDS if kind in chosen]
    in_steps = sum(chosen[kind].sum((1, 2)) for kind in kinds if kind != "answer") + jnp.int32(0)
    before, dealt = jnp.cumsum(in_steps) - in_steps, {}
    for kind in kinds:
        mask = chosen[kind]
        if kind == "answer":
            index = in_steps.sum() + mask.cumsum()
        else:
            index = before[:, None] + mask.reshape(len(mask), -1).cumsum(1)
            before += mask.sum((1, 2))
        dealt[kind] = packed.at[index.reshape(mask.shape) - 1].get(mode="clip")
    return dealt
