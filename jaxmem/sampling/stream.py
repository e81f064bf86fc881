"""Continuous batching: rows join and leave between steps, each under its own Δ and sampler.

`generate` compiles the whole loop for one shape. Here the host calls one compiled layer at a time,
so a new shape costs one layer's compilation, and the batch and its cache can follow the rows.
"""

import copy
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxmem.batching import bucket, take
from jaxmem.models.attention import make_layout
from jaxmem.models.config import DecoderConfig
from jaxmem.models.decoder import Decoder
from jaxmem.models.fast_weights import Delta, FastWeights, LowRank, in_layers
from jaxmem.models.layers import Layer, LayerCache
from jaxmem.models.slots import OpenSlots, read_slots
from jaxmem.sampling.sampler import GREEDY, Sampler, nucleus

_CHUNK = 512  # tokens of a prompt that go through the model at once
_STEP = 32  # a longer chunk is padded to a multiple of this


class DecodeRequest(NamedTuple):
    """One prompt to continue."""

    prompt: Sequence[int]
    fast_weights: Delta
    """Open slots must be those of one row."""
    max_tokens: int
    stops: Collection[int] = ()
    sampler: Sampler = GREEDY
    seed: int = 0
    prefix: int = 0
    """So many of the prompt's first tokens are the same in other requests, and are read once."""


@dataclass(eq=False)
class DecodeRow:
    """A request, and its reply so far. Setting `finish` ends it."""

    request: DecodeRequest
    tokens: list[int] = field(default_factory=list)
    """Without the token that stopped it."""
    finish: Literal["", "stop", "length"] = ""

    @property
    def length(self) -> int:
        return len(self.request.prompt) + len(self.tokens)


@partial(jax.jit, static_argnames="config", donate_argnames="cache")
def _layer(
    config: DecoderConfig,
    params: Layer,
    index: int | None,
    hidden: Float[Array, "rows time width"],
    cache: LayerCache,
    changes: dict[str, LowRank],
    mask: Bool[Array, "rows slots"],
    starts: Int[Array, "rows"],
) -> tuple[Array, LayerCache]:
    """`index` picks one of a stack of layers. `changes` are for all rows, or have one for each."""
    layer = params if index is None else take(params, index)

    def of_row(x: Array, own: LayerCache, changes: dict, mask: Array, start: Array) -> tuple:
        layout = make_layout(config, mask[None], start, len(x))
        return take(layer(x[None], layout, take(own, None), None, changes)[:2], 0)

    axis = 0 if any(a.ndim == 3 for a, _ in changes.values()) else None
    return jax.vmap(of_row, (0, 0, axis, 0, 0))(hidden, cache, changes, mask, starts)


@partial(jax.jit, donate_argnames="target")
def _copy_row(target: LayerCache, place: int, source: LayerCache, row: int) -> LayerCache:
    """As many slots as both have."""

    def copied(x: Array, y: Array) -> Array:
        part = y[row][None][tuple(map(slice, x.shape))]
        return jax.lax.dynamic_update_slice(x, part, (place, *[0] * (x.ndim - 1)))

    return jax.tree.map(copied, target, source)


@partial(jax.jit, static_argnames=("top_k", "cuts"))
def _sample(
    logits: Array, seed: int, step: int, temperature: float, top_p: float, top_k: int, cuts: bool
) -> Array:
    """`Sampler.draw` with a traced temperature and top-p, since each request may bring its own."""
    log_probs = Sampler(1.0, top_k).log_probs((logits - logits.max()) / temperature)
    if cuts:
        log_probs = jnp.where(nucleus(log_probs, top_p), log_probs, -jnp.inf)
    return jax.random.categorical(jax.random.fold_in(jax.random.key(seed), step), log_probs)


_embed, _unembed = jax.jit(Decoder.embed), jax.jit(Decoder.unembed_step)
_read_slots = jax.jit(read_slots)


def _slots_for(tokens: int) -> int:
    """With room for a chunk's padding, or for the first tokens of a reply."""
    return bucket(tokens + _STEP, 128)


def _together(deltas: Sequence[FastWeights]) -> FastWeights:
    """One Δ if the rows share it, and else a stack. Zeros fill up a lower rank, or no change."""
    if not any(deltas) or all(delta is deltas[0] for delta in deltas):
        return deltas[0]
    stacked = {}
    for site, (a, b) in {site: x for delta in deltas for site, x in delta.items()}.items():
        changes = [delta.get(site, LowRank(a[:, :0], b[:0])) for delta in deltas]
        rank = max(len(change.b) for change in changes)
        stacked[site] = LowRank(
            jnp.stack([jnp.pad(a, [(0, 0), (0, rank - len(b))]) for a, b in changes]),
            jnp.stack([jnp.pad(b, [(0, rank - len(b)), (0, 0)]) for _, b in changes]),
        )
    return stacked


class DecodeBatch:
    """The rows that are being decoded, and their caches. It is not for several threads."""

    def __init__(self, model: Decoder) -> None:
        self._ends = copy.copy(model)  # without its layers, which are slow to pass to `jit`
        vars(self._ends)["runs"] = ()
        self._layers = [
            (run.params, index if len(run.layers) > 1 else None)
            for run in model.runs
            for index in range(len(run.layers))
        ]
        self._joining: dict[DecodeRow, list[LayerCache]] = {}
        self._places: list[DecodeRow | None] = []
        self._caches: list[LayerCache] = []
        self._slots = 0
        self._delta: FastWeights = {}
        self._prefix: tuple[Sequence[int], FastWeights, list[LayerCache]] = (), {}, []

    @property
    def rows(self) -> list[DecodeRow]:
        """Those that have not finished."""
        return [row for row in (*self._places, *self._joining) if row and not row.finish]

    def add(self, request: DecodeRequest) -> DecodeRow:
        """Reads a prompt and draws its first token. An empty prompt gets an empty reply."""
        if not (prompt := request.prompt):
            return DecodeRow(request, finish="stop")
        delta, shared = in_layers(request.fast_weights), min(request.prefix, len(prompt) - 1)
        caches = self._empty(1, slots := _slots_for(len(prompt)))
        if shared:
            known, under, read = self._prefix
            if known != prompt[:shared] or not (under is delta or not (under or delta)):
                read = self._empty(1, size := _slots_for(shared))
                self._read(prompt[:shared], 0, read, size, delta)
                self._prefix = prompt[:shared], delta, read
            caches = [_copy_row(own, 0, old, 0) for own, old in zip(caches, read, strict=True)]
        self._draw([row := DecodeRow(request)], *self._read(prompt, shared, caches, slots, delta))
        self._joining[row] = caches
        return row

    def step(self) -> list[DecodeRow]:
        """Draws the next token of each unfinished row, and gives those rows."""
        if not (rows := self.rows):
            self._joining, self._places, self._caches, self._delta = {}, [], [], {}
            return []
        self._arrange(rows)
        ids = np.array([[row.tokens[-1] if row else 0] for row in self._places], np.int32)
        ends = np.array([row.length if row else 1 for row in self._places], np.int32)
        states = self._forward(ids, ends - 1, ends, self._caches, self._slots, self._delta)
        self._draw(self._places, *states)
        return rows

    def _empty(self, rows: int, slots: int) -> list[LayerCache]:
        return [params.empty_cache(rows, slots) for params, _ in self._layers]

    def _arrange(self, rows: Sequence[DecodeRow]) -> None:
        """Gives each row a place. Sizes are rounded up, so that few are compiled."""
        size, longest = 1 << (len(rows) - 1).bit_length(), max(row.length for row in rows)
        sources = {row: (self._caches, n) for n, row in enumerate(self._places) if row}
        sources |= {row: (caches, 0) for row, caches in self._joining.items()}
        places = [row if row in rows else None for row in self._places]
        if size != len(places) or not longest <= self._slots <= max(3 * longest, 128):
            places, self._slots = [None] * size, _slots_for(longest)
            self._caches = self._empty(size, self._slots)
        if moving := [row for row in rows if row not in places]:
            for row in moving:
                places[place := places.index(None)] = row
                caches, old = sources[row]
                for n, cache in enumerate(caches):
                    self._caches[n] = _copy_row(self._caches[n], place, cache, old)
            requests = ((row or rows[0]).request for row in places)
            self._delta = _together([in_layers(request.fast_weights) for request in requests])
        self._places, self._joining = places, {}

    def _read(
        self,
        ids: Sequence[int],
        first: int,
        caches: list[LayerCache],
        slots: int,
        delta: FastWeights,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Reads one row from `first` on, and gives what `_forward` gives for its last token."""
        for start in range(first, len(ids), _CHUNK):
            chunk = np.array(ids[start : start + _CHUNK], np.int32)
            bounds = np.array([[start], [start + len(chunk)]], np.int32)
            room = min(bucket(len(chunk)) - len(chunk), -len(chunk) % _STEP)
            padded = np.pad(chunk, (0, room))[None]
            states = self._forward(padded, bounds[0], bounds[1], caches, slots, delta)
        return states

    def _forward(
        self,
        ids: np.ndarray,
        starts: np.ndarray,
        ends: np.ndarray,
        caches: list[LayerCache],
        slots: int,
        delta: FastWeights,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Fills `caches`. Gives each row's last state, in the model's middle and at its end."""
        config, hidden = self._ends.config, _embed(self._ends, ids)
        middle, layout = hidden, jax.device_put((np.arange(slots) < ends[:, None], starts))
        for n, (params, index) in enumerate(self._layers):
            changes = {site.projection: x for site, x in delta.items() if site.layer == n}
            hidden, caches[n] = _layer(config, params, index, hidden, caches[n], changes, *layout)
            middle = hidden if n == config.half - 1 else middle
        last = np.arange(len(ids)), ends - starts - 1
        return np.asarray(middle)[last], np.asarray(hidden)[last]

    def _draw(
        self, places: Sequence[DecodeRow | None], middle: np.ndarray, hidden: np.ndarray
    ) -> None:
        rows = [(place, row) for place, row in enumerate(places) if row]
        for place, row in rows:
            if isinstance(opened := row.request.fast_weights, OpenSlots):
                hidden[place] += np.asarray(_read_slots(opened, middle[place][None, None]))[0, 0]
        logits = np.asarray(_unembed(self._ends, hidden))
        for place, row in rows:
            request, sampler = row.request, row.request.sampler
            if sampler.temperature:
                settings = max(sampler.temperature, 1e-6), sampler.top_p, sampler.top_k
                step = request.seed, len(row.tokens)
                token = int(_sample(logits[place], *step, *settings, sampler.top_p < 1))
            else:
                token = int(logits[place].argmax())
            if token in request.stops:
                row.finish = "stop"
                continue
            row.tokens.append(token)
            row.finish = "length" if len(row.tokens) == request.max_tokens else ""


def stream_rows(
    model: Decoder, requests: Iterable[DecodeRequest], size: int
) -> Iterator[tuple[int, DecodeRow]]:
    """Decodes up to `size` requests at a time. Yields a row, with its number, after each token."""
    batch, numbers = DecodeBatch(model), dict[DecodeRow, int]()
    for number, request in enumerate(requests):
        numbers[row := batch.add(request)] = number
        yield number, row
        while len(batch.rows) == size:
            yield from ((numbers[row], row) for row in batch.step())
        numbers = {row: numbers[row] for row in batch.rows}
    while rows := batch.step():
        yield from ((numbers[row], row) for row in rows)


def finished_rows(
    model: Decoder, requests: Iterable[DecodeRequest], size: int
) -> Iterator[DecodeRow]:
    """Each request's row, in order, as soon as it and those before it have finished."""
    done, due = dict[int, DecodeRow](), 0
    for number, row in stream_rows(model, requests, size):
        if row.finish:
            done[number] = row
        while due in done:
            yield done.pop(due)
            due += 1
