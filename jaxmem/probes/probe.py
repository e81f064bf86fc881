"""`probe`: measures the rank of states or of Δ, and writes `probe.json` and a report."""

import itertools
import json
import logging
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jaxmem.data.files import digest, exclusively, read_json_object, sha256, write_text
from jaxmem.data.hub import model_fingerprint
from jaxmem.data.progress import Report, silent
from jaxmem.data.records import listed
from jaxmem.errors import require
from jaxmem.models.checkpoint import load_config, load_model
from jaxmem.models.config import DeltaNetConfig
from jaxmem.models.tokenizer import Tokenizer, load_tokenizer
from jaxmem.probes.report import render_report
from jaxmem.probes.spectra import (
    THRESHOLD,
    change_spectrum,
    effective_rank,
    nuclear_norm,
    state_spectra,
)
from jaxmem.probes.tally import Measured, SpectrumSums, summarise
from jaxmem.probes.windows import Files, as_paths, require_text, windows
from jaxmem.settings import flatten
from jaxmem.store.folder import MemoryFolder
from jaxmem.store.memory import Memory
from jaxmem.tokens import Tokens

FORMAT = 1
RESULT, _UNFINISHED = "probe.json", ".unfinished.json"
_SECONDS_BETWEEN_SAVES = 10


@dataclass(frozen=True)
class Probing:
    """The settings of `probe`."""

    times: tuple[int, ...] = (16, 32, 64, 128, 256, 512, 1024, 2048)
    """Tokens into a window. The last is a window's length."""
    threshold: float = THRESHOLD
    """A singular value counts towards the rank if it is above this share of the largest."""
    windows: int = 0
    """The most to read of each file. 0 reads all."""
    dtype: str = "auto"
    """Of the weights. States are float32."""

    def __post_init__(self) -> None:
        rising = all(a < b for a, b in itertools.pairwise((0, *self.times)))
        require(bool(self.times) and rising, "times must rise, from 1 or more.")
        require(
            1e-6 <= self.threshold < 1, "threshold must be below 1 and, for float32, 1e-6 or more."
        )
        require(self.windows >= 0, "windows must be 0 or more.")


def delta_net_of(model: str | Path) -> DeltaNetConfig:
    net = load_config(model).delta_net
    require(
        net is not None and any(net.key_heads),
        f"{model} has no linear-attention layer. Qwen3.5 and Qwen3-Next have them.",
    )
    assert net is not None
    return net


def tokenizer_of(model: str | Path) -> Tokenizer:
    tokenizer = load_tokenizer(model, chat=False)
    tokenizer.require_within(load_config(model).vocab_size)
    return tokenizer


def heads_of(net: DeltaNetConfig) -> list[tuple[int, int]]:
    """Each value head's layer, and its number in there."""
    return [(layer, n) for layer, heads in enumerate(net.key_heads) for n in range(len(heads))]


def probe(
    files: Files,
    out: str | Path,
    *,
    model: str | Path | None = None,
    settings: Probing | None = None,
    report: Report = silent,
) -> dict[str, Any]:
    """Measures the effective rank and nuclear norm of linear-attention states, or of a memory's Δ.

    Called again with the same arguments, it resumes.

    Args:
        files: text files, or one memory's folder.
        out: the folder for `probe.json` and `report.html`.
        model: a Hugging Face id or a checkpoint folder. A memory defaults to its own.
        settings: None uses the defaults.
        report: a progress callback, called with the stage, the parts done and their total.

    Returns:
        The contents of `probe.json`, with the keys `format`, `job`, `threshold`, `kind` and
            `model`. Texts add `heads` (each one's `rank` and `nuclear_norm` at each time), `times`,
            `windows`, `strata`, `consistency`, `files`, `fingerprint` and `most_rank`. A memory
            adds `changes` (each site's `rank`, `nuclear_norm` and `spectrum`).
    """
    paths, out, settings = as_paths(files), Path(out).expanduser(), settings or Probing()
    require(bool(paths), "Name a text file, or a memory's folder.")
    for path in (path for path in paths if path.is_dir()):
        require(
            MemoryFolder(path).manifest.exists(),
            f"{path} is a folder, but not a memory. Name its files, as in {path}/*.md.",
        )
        require(len(paths) == 1, f"{path} is a memory. Probe it by itself.")
    require(
        (out / RESULT).exists() or not (out / "report.html").exists(),
        f"{out} holds a report that is not a probe's. Choose another folder.",
    )
    require(model is not None or paths[0].is_dir(), "Name the model that reads the texts: --model.")
    with exclusively(out):
        if model is None or paths[0].is_dir():
            _earlier(out, job := digest(str(paths[0])))
            result = _of_memory(Memory.open(paths[0], model, report=report), settings)
        else:
            delta_net_of(model)
            texts = [(str(path), sha256(path)) for path in paths]
            job = digest(FORMAT, model_fingerprint(model), flatten(settings), texts)
            finished, unfinished = _earlier(out, job)
            result = finished or _of_texts(paths, model, settings, out, unfinished, report)
        result = {"format": FORMAT, "job": job, "threshold": settings.threshold} | result
        write_text(out / RESULT, json.dumps(result, allow_nan=False))
        write_text(out / "report.html", render_report(result))
        (out / _UNFINISHED).unlink(missing_ok=True)
    return result


def _earlier(out: Path, job: str) -> list[dict[str, Any]]:
    """This job's result and its progress, each empty if there is none. No other job's is lost."""
    paths = out / RESULT, out / _UNFINISHED
    found = [read_json_object(path) if path.exists() else {} for path in paths]
    require(
        all(stored.get("job") == job for stored in found if stored),
        f"{out} holds a probe of other files, weights or settings. Choose another folder.",
    )
    return [found[0], {"job": job} | found[1]]


def _of_memory(memory: Memory, settings: Probing) -> dict[str, Any]:
    delta = memory.fast_weights()
    require(bool(delta), "The memory has written no pairs, so it has no Δ.")
    spectra = {site: np.asarray(change_spectrum(delta[site])) for site in sorted(delta)}
    changes = [
        site._asdict()
        | {
            "rank": int(effective_rank(spectrum, settings.threshold)),
            "nuclear_norm": float(nuclear_norm(spectrum)),
            "spectrum": spectrum.tolist(),
        }
        for site, spectrum in spectra.items()
    ]
    return {"kind": "memory", "model": memory.show()["model"], "changes": changes}


def _of_texts(
    paths: list[Path],
    name: str | Path,
    settings: Probing,
    out: Path,
    progress: dict[str, Any],
    report: Report,
) -> dict[str, Any]:
    for path in paths:
        require_text(path)
    net, tokenizer, times = delta_net_of(name), tokenizer_of(name), settings.times
    report("loading the model", 0, 1)
    model, heads = load_model(name, settings.dtype, scan_layers=False), heads_of(net)

    def measure(ids: list[int]) -> Measured:
        spectra = np.asarray(state_spectra(model, Tokens.of(ids, times[-1]).ids, times))
        reached = np.array(times) <= len(ids)
        require(np.isfinite(spectra[reached]).all(), f"The states of {name} are not finite.")
        both = effective_rank(spectra, settings.threshold), nuclear_norm(spectra)
        return np.where(reached[:, None], np.array(both, float), np.nan)

    def save() -> float:
        if any(counts):
            stored = {"tally": [x.tolist() for x in tally], "windows": counts}
            write_text(out / _UNFINISHED, json.dumps(progress | stored))
        return time.monotonic()

    # The tally, and the windows in it from each file, always change in one statement.
    tally = SpectrumSums._make(
        map(np.array, progress.get("tally") or SpectrumSums.empty(len(times), len(heads)))
    )
    counts, saved = progress.get("windows", [0]), time.monotonic()
    starts = np.cumsum([0, *(path.stat().st_size for path in paths)])
    try:
        for file in range(len(counts) - 1, len(paths)):
            read, most = starts[file], settings.windows or None
            every = itertools.islice(windows(paths[file], tokenizer, times[-1]), most)
            for number, ids in enumerate(every, 1):
                if number > counts[-1] and len(ids) >= times[0]:
                    report("probing, kB", int(read // 1000), int(starts[-1] // 1000))
                    tally, counts = tally.add(measure(ids)), [*counts[:-1], number]
                    saved = save() if time.monotonic() - saved > _SECONDS_BETWEEN_SAVES else saved
                read += len(tokenizer.decode(ids))
            tally, counts = tally.close_file(), [*counts, 0]
    finally:
        save()
    counts = counts[:-1]
    require(any(counts), f"No text has {times[0]} tokens. Give a longer one, or lower `times`.")
    if short := [path for path, count in zip(paths, counts, strict=True) if not count]:
        logging.getLogger(__name__).warning(
            "Left out, with fewer than %d tokens: %s", times[0], listed(p.name for p in short)
        )
    return {
        "kind": "states",
        "model": str(name),
        "fingerprint": model_fingerprint(name),
        "files": [{"path": str(p), "windows": n} for p, n in zip(paths, counts, strict=True)],
        "most_rank": min(net.key_width, net.value_width),
    } | summarise(tally, list(times), heads)
