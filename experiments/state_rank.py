"""Probes a distilled SmolLM2-135M beside its untrained twin, and prunes its heads, for three seeds.

    python -m experiments.state_rank --hotpotqa FILE --squad FILE

It distils on HotpotQA's paragraphs. Some of SQuAD's articles are probed, and others give the
perplexity. The SQuAD file is a list of `title` and `context`. Run it again to resume.
"""

import json
from functools import cache
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tyro

import jaxmem
from experiments import distil
from experiments.paired import with_interval
from jaxmem.data.files import read_json, write_text
from jaxmem.data.hub import checkpoint_folder
from jaxmem.data.json_records import read_records
from jaxmem.models.config_json import decoder_config
from jaxmem.models.decoder import Decoder
from jaxmem.probes.costs import perplexity
from jaxmem.probes.heads import choose_heads, without_heads
from jaxmem.probes.probe import delta_net_of, heads_of
from jaxmem.probes.prune import read_probe

TEACHER = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTH, WINDOWS, ARTICLES = 512, 96, 8
STEPS, FRACTION, RANDOM_CHOICES = 288, 4 / 9, 3


def write_articles(folder: Path, squad: Path) -> list[Path]:
    articles: dict[str, list[str]] = {}
    for passage in read_json(squad):
        articles.setdefault(passage["title"], []).append(passage["context"])
    paths = [folder / f"{number}.txt" for number in range(len(articles))]
    for path, passages in zip(paths, articles.values(), strict=True):
        write_text(path, "\n".join(passages))
    return paths[: 2 * ARTICLES]


def teacher_activations(teacher: Decoder, hotpotqa: Path, path: Path) -> np.ndarray:
    if not path.exists():
        rows = (row for _, row in read_records(hotpotqa))
        paragraphs = dict.fromkeys("".join(lines) for row in rows for _, lines in row["context"])
        ids = jaxmem.load_tokenizer(TEACHER).encode("\n".join(paragraphs))
        windows = np.reshape(ids[: WINDOWS * LENGTH], (WINDOWS, LENGTH))
        np.save(path, np.array([distil.attention_activations(teacher, x) for x in windows]))
    return np.load(path, mmap_mode="r")


def pruned_perplexities(
    folder: Path, probe: Path, windows: list[list[int]], seed: int
) -> dict[str, float]:
    """With the same number of heads cut from each layer. `random` is a geometric mean."""
    model, heads = jaxmem.load_model(folder), heads_of(delta_net_of(folder))
    scores, _ = read_probe(probe, folder, jaxmem.Pruning().alpha)

    def after(order: np.ndarray) -> float:
        removed = choose_heads([heads[n] for n in order.argsort()], FRACTION, per_layer=True)
        return perplexity(without_heads(model, removed), windows)

    draws = np.random.default_rng(seed).random((RANDOM_CHOICES, len(heads)))
    random = float(np.exp(np.mean(np.log(list(map(after, draws))))))
    return {"high": after(-scores), "low": after(scores), "random": random}


def main(hotpotqa: Path, squad: Path, out: Path = Path("runs/state_rank"), seeds: int = 3) -> None:
    articles, tokenizer = write_articles(out / "articles", squad), jaxmem.load_tokenizer(TEACHER)
    windows = [tokenizer.encode(path.read_text())[:LENGTH] for path in articles[1::2]]
    teacher, base = jaxmem.load_model(TEACHER, "float32"), checkpoint_folder(TEACHER, weights=False)
    config, probing = (
        decoder_config(distil.hybrid_settings(base)),
        ("times=[32,128,512]", "windows=1"),
    )
    activations = cache(lambda: teacher_activations(teacher, hotpotqa, out / "activations.npy"))

    def study(seed: int, folder: Path) -> dict[str, Any]:
        twin = distil.untrained_twin(teacher, config, jax.random.key(seed))
        if not (folder / "distilled/config.json").exists():
            distil.save(twin, base, folder / "twin")
            distil.save(
                distil.distilled(twin, activations(), STEPS, seed), base, folder / "distilled"
            )
        found: dict[str, Any] = {"perplexity": {}}
        for name in ("twin", "distilled"):
            model, settings = folder / name, jaxmem.override(jaxmem.Probing(), probing)
            probed = jaxmem.probe(
                articles[::2], folder / f"{name}-probe", model=model, settings=settings
            )
            ranks = np.array([head["rank"][-1] for head in probed["heads"]])
            found[name] = {key: probed[key] for key in ("strata", "consistency")}
            found[name]["rank_quartiles"] = np.percentile(ranks, [0, 25, 50, 75, 100]).tolist()
            found["perplexity"][name] = perplexity(jaxmem.load_model(model), windows)
        found["perplexity"] |= pruned_perplexities(
            folder / "distilled", folder / "distilled-probe", windows, seed
        )
        return found

    paths = [out / str(seed) / "study.json" for seed in range(seeds)]
    for seed, path in enumerate(paths):
        if not path.exists():
            write_text(path, json.dumps(study(seed, path.parent)))
        print(f"seed {seed}: {path.read_text()}", flush=True)
    print(f"teacher: perplexity {perplexity(teacher, windows):.1f}")
    each = [read_json(path)["perplexity"] for path in paths]
    for name in ("high", "low"):
        print(f"{name} less random:", with_interval([x[name] - x["random"] for x in each], 2))


if __name__ == "__main__":
    tyro.cli(main)
