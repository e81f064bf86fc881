"""`prune`: removes heads by their probe scores, and measures the cost of each selection."""

import itertools
import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmem.data.files import exclusively, read_json_object, require_free, write_text
from jaxmem.data.hub import checkpoint_folder, model_fingerprint
from jaxmem.data.progress import Report, silent
from jaxmem.errors import InputError, require, require_positive, unknown
from jaxmem.models.checkpoint import load_model
from jaxmem.models.decoder import Decoder
from jaxmem.models.export import export_model
from jaxmem.probes import costs
from jaxmem.probes.heads import choose_heads, joint_scores, without_heads
from jaxmem.probes.probe import FORMAT, RESULT, delta_net_of, heads_of, tokenizer_of
from jaxmem.probes.windows import Files, as_paths, require_text, windows
from jaxmem.rollout.agents import seed_key
from jaxmem.settings import flatten

_SELECTIONS = ("high", "low", "random")
_RESULT = "prune.json"


@dataclass(frozen=True)
class Pruning:
    """The settings of `prune`."""

    alpha: float = 0.5
    """The rank's share of a head's score. The rest is its norm's."""
    per_layer: bool = False
    """Remove the same fraction of every layer."""
    windows: int = 16
    """The most that perplexity is measured on, taken from each file in turn."""
    window_tokens: int = 2048
    dtype: str = "auto"
    """Of the weights, as they are measured."""

    def __post_init__(self) -> None:
        require(0 <= self.alpha <= 1, "alpha must be from 0 to 1.")
        require_positive(self, "windows")
        require(self.window_tokens > 1, "window_tokens must be 2 or more.")


def read_probe(folder: Path, model: str | Path, alpha: float) -> tuple[np.ndarray, list[str]]:
    """Each head's score, and the files that were probed."""
    path = folder / RESULT if folder.name != RESULT else folder
    require(path.exists(), f"{folder} holds no {RESULT}. Make one with `jaxmem probe`.")
    probed = read_json_object(path)
    require(probed.get("format") == FORMAT, f"{path} is not a probe of format {FORMAT}.")
    require(probed.get("kind") == "states", f"{path} is of a memory. Probe the model on texts.")
    require(
        probed.get("fingerprint") == model_fingerprint(model),
        f"{path} was measured on other weights ({probed.get('model')}). Probe {model} first.",
    )
    try:
        means = np.mean([[head["rank"], head["nuclear_norm"]] for head in probed["heads"]], 2)
        scores = joint_scores(means[:, 0], means[:, 1], probed["most_rank"], alpha)
        return scores, [file["path"] for file in probed["files"]]
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged ({error!r}). Probe again.") from error


def _sample(paths: list[Path], model: str | Path, settings: Pruning) -> list[list[int]]:
    for path in paths:
        require_text(path)
    tokenizer, found = tokenizer_of(model), []
    for path in paths[: settings.windows]:
        first = itertools.islice(windows(path, tokenizer, settings.window_tokens), settings.windows)
        found += [(number, ids) for number, ids in enumerate(first) if len(ids) > 1]
    require(bool(found), "A perplexity needs a text of two tokens or more.")
    return [ids for _, ids in sorted(found, key=lambda pair: pair[0])[: settings.windows]]


def _narrowest(x: jax.Array) -> jax.Array:
    """A CPU loads bfloat16 as float32, which would double the checkpoint."""
    narrow = x.astype(jnp.bfloat16)
    return narrow if (narrow == x).all() else x


def prune(
    model: str | Path,
    probe: str | Path,
    out: str | Path,
    *,
    fraction: float,
    select: str = "high",
    texts: Files = (),
    settings: Pruning | None = None,
    seed: int = 0,
    report: Report = silent,
) -> dict[str, Any]:
    """Saves a model without some linear-attention heads, and measures all three selections.

    A head's score is α · rank / d + (1 − α) · norm / the largest norm, where d is the full rank.

    Args:
        model: a Hugging Face id or a checkpoint folder.
        probe: the folder of a probe of this model.
        out: the folder for the pruned checkpoint and `prune.json`.
        fraction: the share of the heads to remove, above 0 and below 1.
        select: remove the heads with `high` scores, as the paper does, `low` ones or `random` ones.
        texts: files to measure perplexity on. The default is those that were probed.
        settings: None uses the defaults.
        seed: seeds the random selection.
        report: a progress callback, called with the stage, the parts done and their total.

    Returns:
        The contents of `prune.json`, with the keys `format`, `model`, `fraction`, `select`, `seed`,
            `settings`, `texts`, `tokens`, `before` and `after`. `before` holds `heads`,
            `state_bytes`, `parameters` and `perplexity`. `after` holds the same for each selection,
            with its `speedup` and the heads `removed`.
    """
    out, settings = Path(out).expanduser(), settings or Pruning()
    if select not in _SELECTIONS:
        raise unknown("selection", select, _SELECTIONS)
    require(0 < fraction < 1, f"The fraction must be above 0 and below 1, not {fraction}.")
    seed_key(seed)
    heads, base = heads_of(delta_net_of(model)), checkpoint_folder(model, weights=False)
    require(out.resolve() != base.resolve(), f"{out} is the model itself. Choose another folder.")
    require_free(out, _RESULT, "pruning")
    scores, probed = read_probe(Path(probe).expanduser(), model, settings.alpha)
    orders = -scores, scores, np.random.default_rng(seed).random(len(heads))
    removed = {
        name: choose_heads(
            [heads[n] for n in order.argsort(stable=True)], fraction, settings.per_layer
        )
        for name, order in zip(_SELECTIONS, orders, strict=True)
    }
    if not (paths := as_paths(texts)):
        logging.getLogger(__name__).warning(
            "Perplexity is measured on the texts that chose the heads. Give others with --texts."
        )
    sample = _sample(paths := paths or as_paths(probed), model, settings)

    def measured(pruned: Decoder) -> dict[str, Any]:
        assert pruned.config.delta_net is not None
        return {
            "heads": len(heads_of(pruned.config.delta_net)),
            "state_bytes": pruned.config.delta_net.state_bytes,
            "parameters": sum(x.size for _, x in pruned.tensors()),
            "perplexity": costs.perplexity(pruned, sample),
        }

    with exclusively(out):
        report("loading the model", 0, 1)
        whole = load_model(model, settings.dtype)
        report("measuring before", 0, 1 + len(removed))
        before, after = measured(whole), {}
        for done, (name, some) in enumerate(removed.items(), 1):
            report(f"measuring {name}", done, 1 + len(removed))
            pruned = without_heads(whole, some)
            after[name] = measured(pruned) | costs.decoding_speed(whole, pruned)
            saved = before["state_bytes"] - after[name]["state_bytes"]
            after[name] |= {"state_bytes_saved": saved, "removed": list(map(list, some))}
        result = {
            "format": FORMAT,
            "model": str(model),
            "fraction": fraction,
            "select": select,
            "seed": seed,
            "settings": flatten(settings),
            "texts": list(map(str, paths)),
            "tokens": sum(len(ids) - 1 for ids in sample),
            "before": before,
            "after": after,
        }
        report("saving", 0, 1)
        for old in out.glob("model*.safetensors*"):  # no other model is ever beside these results
            old.unlink()
        write_text(out / _RESULT, json.dumps(result))
        export_model(jax.tree.map(_narrowest, without_heads(whole, removed[select])), base, out)
    return result
