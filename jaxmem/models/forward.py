"""Running tokens through the decoder under θ₀+Δ, with or without a cache."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from jaxmem.batching import take
from jaxmem.models.attention import KV, Layout, make_layout
from jaxmem.models.collectives import gather, own_part, unsharded
from jaxmem.models.decoder import Decoder, Run
from jaxmem.models.fast_weights import Delta, FastWeights, LowRank, Site, in_layers
from jaxmem.models.layers import Layer, LayerCache, LayerOutput, at_places
from jaxmem.models.mesh import MODEL
from jaxmem.models.slots import OpenSlots, read_slots
from jaxmem.tokens import Tokens


class Cache(NamedTuple):
    """Each run of layers' KV cache or recurrent state, valid only under the Δ that made it."""

    runs: tuple[LayerCache, ...]
    mask: Bool[Array, "rows slots"]

    def grow(self, slots: int) -> "Cache":
        """Adds empty slots to decode into."""

        def pad(x: Array) -> Array:
            return jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, slots), (0, 0)])

        runs = tuple(KV(*map(pad, run)) if isinstance(run, KV) else run for run in self.runs)
        return Cache(runs, jnp.pad(self.mask, [(0, 0), (0, slots)]))


def empty_cache(runs: Sequence[Run], rows: int, slots: int, prefix: Cache | None) -> Cache:
    """No row has read a token yet. A recurrent state starts as the prefix left it."""

    def of(index: int, run: Run) -> LayerCache:
        empty = run.params.empty_cache(rows, slots)
        start = empty if prefix is None or isinstance(empty, KV) else prefix.runs[index]
        stack = (len(run.layers),) * (len(run.layers) > 1)
        return jax.tree.map(lambda x, like: jnp.broadcast_to(x, stack + like.shape), start, empty)

    return Cache(tuple(map(of, range(len(runs)), runs)), jnp.zeros((rows, slots), bool))


class Pass(NamedTuple):
    """The outputs of a forward pass."""

    hidden: Float[Array, "rows time width"]
    cache: Cache
    keys: dict[Site, Float[Array, "rows time inputs"]]
    """What went into each projection that has fast weights."""
    middle: Float[Array, "rows time width"]
    """The residual stream after the model's lower half, if the pass went through its last layer."""


class _LayerInputs(NamedTuple):
    params: Layer
    own: LayerCache | None
    shared: LayerCache | None
    changes: dict[str, LowRank]


def run_layers(
    model: Decoder,
    runs: Sequence[Run],
    hidden: Float[Array, "rows time width"],
    mask: Bool[Array, "rows time"],
    fast_weights: FastWeights,
    *,
    prefix: Cache | None = None,
    cache: Cache | None = None,
    start: Int[Array, ""] | int = 0,
    segments: Int[Array, "rows time"] | None = None,
    places: Int[Array, "places"] | None = None,
    remat: bool = False,
) -> Pass:
    """Applies `runs`, which are all or some of `model.runs_for(fast_weights)`.

    Args:
        prefix: one row that comes before every row of the batch, from the same runs.
        cache: each row's own earlier tokens. The new ones go into it from slot `start`.
        segments: for rows that pack several sequences end to end, which one each token is in.
            They do not see each other. Not for use with `cache`.
        places: give `hidden` and `keys` at these tokens alone, as `at_places` does. That spares
            most of the last layer's work.
        remat: a backward pass keeps each layer's input alone, and runs the layer again.
    """
    time = mask.shape[1]
    if cache is not None:
        mask = jax.lax.dynamic_update_slice_in_dim(cache.mask, mask, start, 1)
    prefix_mask = None if prefix is None else prefix.mask
    layout = make_layout(model.config, mask, start, time, prefix_mask, segments)

    call = _call_layer_again if remat else _call_layer

    def inputs_of(index: int) -> _LayerInputs:
        layer = runs[index].layers.start
        own, shared = (None if x is None else x.runs[index] for x in (cache, prefix))
        changes = {s.projection: c for s, c in fast_weights.items() if s.layer == layer}
        return _LayerInputs(runs[index].params, own, shared, changes)

    def form_of(index: int) -> object:
        """Layers with alike changes are scanned, or XLA may recompute all of them at once."""
        inputs = inputs_of(index)
        if not (remat and inputs.changes and places is None):
            return index
        return jax.tree.structure(inputs), [x.shape for x in jax.tree.leaves(inputs)]

    caches, middle, half = [], hidden, model.config.half
    keys: dict[Site, Array] = {}
    for _, [index, *alike] in itertools.groupby(range(len(runs)), form_of):
        run, (params, own, shared, changes) = runs[index], inputs_of(index)
        wanted, after = (places, None) if run is runs[-1] else (None, places)
        if len(run.layers) > 1:
            (hidden, tapped), kept = _scan_layers(call, run, half - 1, hidden, layout, own, shared)
            hidden = at_places(hidden, wanted)
            middle = at_places(tapped, places) if half - 1 in run.layers else middle
            caches.append(kept)
            continue
        if alike:
            outputs = _scan_changed(call, [*map(inputs_of, (index, *alike))], hidden, layout)
        else:
            outputs = [call(params, hidden, layout, own, shared, changes, wanted)]
        for layer, (hidden, kept, inputs) in enumerate(outputs, run.layers.start):
            keys |= {Site(layer, name): at_places(x, after) for name, x in inputs.items()}
            middle = at_places(hidden, after) if layer == half - 1 else middle
            caches.append(kept)
    hidden = hidden if runs else at_places(hidden, places)
    return Pass(hidden, Cache(tuple(caches), mask), keys, middle)


@jax.jit  # so that layers of one shape are traced once, however many there are
def _call_layer(
    layer: Layer,
    hidden: Array,
    layout: Layout,
    own: LayerCache | None,
    shared: LayerCache | None,
    changes: dict[str, LowRank],
    places: Array | None = None,
) -> LayerOutput:
    return unsharded(layer, layer.config.width)(hidden, layout, own, shared, changes, places)


def _call_layer_again(layer: Layer, hidden: Array, *rest: Any) -> LayerOutput:
    """The backward pass keeps only `hidden`, and on a mesh only this device's part of it."""
    split = "down" in layer.projections and layer.projections["down"].splits_inputs
    if not split or hidden.shape[-1] % jax.lax.axis_size(MODEL):
        return jax.checkpoint(_call_layer)(layer, hidden, *rest)
    return _call_layer_from_part(layer, own_part(hidden, -1), *rest)


@jax.checkpoint
def _call_layer_from_part(layer: Layer, part: Array, *rest: Any) -> LayerOutput:
    return _call_layer(layer, gather(part, -1), *rest)


def _scan_layers(
    call: Callable[..., LayerOutput],
    run: Run,
    tap: int,
    hidden: Array,
    layout: Layout,
    own: LayerCache | None,
    shared: LayerCache | None,
) -> tuple[tuple[Array, Array], LayerCache]:
    """The outputs of the last layer and of the layer `tap`, and the caches."""

    def step(carry: tuple[Array, Array], inputs: Any) -> tuple[tuple[Array, Array], LayerCache]:
        (hidden, tapped), (number, layer, own, shared) = carry, inputs
        output = call(layer, hidden, layout, own, shared, {})
        return (output.hidden, jnp.where(number == tap, output.hidden, tapped)), output.cache

    return jax.lax.scan(step, (hidden, hidden), (np.array(run.layers), run.params, own, shared))


def _scan_changed(
    call: Callable[..., LayerOutput], layers: list[_LayerInputs], hidden: Array, layout: Layout
) -> list[LayerOutput]:
    def step(hidden: Array, layer: _LayerInputs) -> tuple[Array, LayerOutput]:
        output = call(layer.params, hidden, layout, *layer[1:])
        return output.hidden, output

    last, outputs = jax.lax.scan(step, hidden, jax.tree.map(lambda *xs: jnp.stack(xs), *layers))
    *earlier, final = (take(outputs, number) for number in range(len(layers)))
    return [*earlier, final._replace(hidden=last)]  # so that XLA can drop the stack of states


def forward(
    model: Decoder,
    tokens: Tokens,
    fast_weights: Delta,
    *,
    prefix: Cache | None = None,
    cache: Cache | None = None,
    start: Int[Array, ""] | int = 0,
    remat: bool = False,
) -> Pass:
    """All layers, on a batch of tokens. `model.unembed` turns the positions you need to logits."""
    changes = in_layers(fast_weights)
    after = run_layers(
        model,
        model.runs_for(changes),
        model.embed(tokens.ids),
        tokens.mask,
        changes,
        prefix=prefix,
        cache=cache,
        start=start,
        remat=remat,
    )
    if isinstance(fast_weights, OpenSlots):
        return after._replace(hidden=after.hidden + read_slots(fast_weights, after.middle))
    return after


@jax.jit
def logits(
    model: Decoder, tokens: Tokens | ArrayLike, fast_weights: Delta | None = None
) -> Float[Array, "batch time vocab"]:
    """Computes next-token logits under θ₀+Δ.

    Args:
        model: θ₀.
        tokens: ids of shape [batch, time], or padded `Tokens` of that shape.
        fast_weights: Δ, shared by all rows, or from `open_gate` for these rows. None is no change.

    Returns:
        Logits of shape [batch, time, vocab], in at least float32.
    """
    if not isinstance(tokens, Tokens):
        ids = jnp.asarray(tokens)
        tokens = Tokens(ids, jnp.ones(ids.shape, bool))
    chex.assert_rank(tokens.ids, 2, custom_message="tokens must be [batch, time]")
    return model.unembed(forward(model, tokens, fast_weights or {}).hidden)
