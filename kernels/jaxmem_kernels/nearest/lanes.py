"""Keeping the best few of many scores, with no comparison across a tile.

Each place in a tile is a lane, and keeps its own best k as the tiles go by. The best k of all are
among those, so one small sort at the end finds them.
"""

import jax
import jax.numpy as jnp

Kept = tuple[jax.Array, jax.Array]
"""Scores, and the number of the tile that each is from."""


def insert(new: Kept, above: Kept | None, old: Kept) -> Kept:
    """What a rank holds after a new tile, from what it and the rank above it held before.

    A tie leaves the earlier tile ahead.
    """

    def where(condition: jax.Array, one: Kept, other: Kept) -> Kept:
        return jnp.where(condition, one[0], other[0]), jnp.where(condition, one[1], other[1])

    kept = where(new[0] > old[0], new, old)
    return kept if above is None else where(new[0] > above[0], above, kept)


def best_places(scores: jax.Array, tiles: jax.Array, k: int) -> jax.Array:
    """From the kept [groups, rows, candidates, lanes], the places of each row's best k."""
    lanes = scores.shape[-1]
    places = tiles.astype(jnp.int32) * lanes + jnp.arange(lanes, dtype=jnp.int32)
    ranked = jax.lax.sort([jax.lax.collapse(x, 2) for x in (-scores, places)], num_keys=2)
    return ranked[1][..., :k]
