"""Trains a small Gated DeltaNet on text and associative recall, probes it, and prunes 38.9%.

    python -m experiments.state_rank --hotpotqa FILE --longmemeval FILE --squad FILE

It trains on the first two. Half of SQuAD's articles are probed, and the other half give the
perplexity. Run it again to resume.
"""

import itertools
import json
import random
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tokenizers
import tyro

import jaxmem
from jaxmem.host.files import read_json, write_text
from jaxmem.host.progress import show_progress
from jaxmem.host.records import read_records
from jaxmem.models.config_json import decoder_config
from jaxmem.models.decoder import random_model
from jaxmem.models.export import write_tensors

CONFIG = {
    "model_type": "qwen3_5_text",
    "architectures": ["Qwen3_5ForCausalLM"],
    "vocab_size": 2048,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention"] * 3,  # no attention, so all recall is the states'
    "linear_num_key_heads": 6,
    "linear_num_value_heads": 12,  # 36 in all, of which 14 are 38.9%
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "num_attention_heads": 1,
    "tie_word_embeddings": True,
    "eos_token_id": 0,
}
TRAINING = ["objective=sft", "batch=16", "micro_batch=2", "learn.model=4e-3", "save_every=100"]
TRAINING += ["evaluate_every=250", "optimizer.warmup_steps=40", "optimizer.weight_decay=0.05"]
LENGTH, WORDS, FRACTION = 256, 64, 0.389


def write_start(folder: Path, text: str) -> None:
    """An untrained model, with a chat template that adds no markup."""
    folder.mkdir(parents=True, exist_ok=True)
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator([text], 2048, special_tokens=["<|end|>"], show_progress=False)
    bpe.save(str(folder / "tokenizer.json"))
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    write_text(folder / "tokenizer_config.json", json.dumps({"chat_template": template}))
    write_text(folder / "config.json", json.dumps(CONFIG))
    write_tensors(random_model(decoder_config(CONFIG), jax.random.key(0)), folder)


def recall_task(tokenizer: Any, pairs: int, rng: random.Random) -> list[list[int]]:
    """Keys that are each followed by a value, and then the same pairs in three other orders."""
    words = [n for n, s in tokenizer.spellings.items() if s[:1] == " " and s[1:].isalpha()]
    keys, values = words[-2 * WORDS : -WORDS], words[-WORDS:]
    told = [(key, rng.choice(values)) for key in rng.sample(keys, pairs)]
    asked = [pair for _ in range(3) for pair in rng.sample(told, pairs)]
    return [list(itertools.chain(*part)) for part in (told, asked)]


def write_examples(folder: Path, tokenizer: Any, text: str) -> None:
    """Three of text to one of recall."""
    ids, rng = tokenizer.encode(text), random.Random(0)
    pieces = (tokenizer.decode(ids[n : n + LENGTH - 8]) for n in range(0, len(ids), LENGTH - 8))
    examples = [["", piece] for piece in pieces if 1 < len(tokenizer.encode(piece)) <= LENGTH]
    tasks = (recall_task(tokenizer, rng.choice([4, 8, 16, 32]), rng) for _ in examples[::3])
    examples += [list(map(tokenizer.decode, task)) for task in tasks]
    rng.shuffle(examples)
    lines = [
        json.dumps(
            {"messages": [{"role": "user", "content": u}, {"role": "assistant", "content": a}]}
        )
        for u, a in examples
    ]
    write_text(folder / "held_out.jsonl", "\n".join(lines[:64]))
    write_text(folder / "train.jsonl", "\n".join(lines[64:]))


def recall_accuracy(folder: Path) -> float:
    """On 64 new lists of 32 pairs, the first time that each key is asked."""
    tokenizer, rng = jaxmem.load_tokenizer(folder), random.Random(1)
    tasks = [recall_task(tokenizer, 32, rng) for _ in range(64)]
    ids = np.array([told + asked[:64] for told, asked in tasks])
    predicted = jaxmem.logits(jaxmem.load_model(folder), ids).argmax(-1)
    return float((predicted[:, 64::2] == ids[:, 65::2]).mean())


def training_text(hotpotqa: Path, longmemeval: Path) -> str:
    questions, histories = (row for _, row in read_records(hotpotqa)), read_json(longmemeval)
    paragraphs = ["".join(lines) for row in questions for _, lines in row["context"]]
    turns = [t["content"] for h in histories for chat in h["haystack_sessions"] for t in chat]
    return "\n".join(dict.fromkeys(paragraphs + turns))


def write_articles(folder: Path, squad: Path) -> list[Path]:
    articles: dict[str, list[str]] = {}
    for passage in read_json(squad):
        articles.setdefault(passage["title"], []).append(passage["context"])
    paths = [folder / f"{number}.txt" for number in range(len(articles))]
    for path, passages in zip(paths, articles.values(), strict=True):
        write_text(path, "\n".join(passages))
    return paths


def main(
    hotpotqa: Path,
    longmemeval: Path,
    squad: Path,
    out: Path = Path("runs/state_rank"),
    steps: int = 1000,
) -> None:
    if not (out / "train.jsonl").exists():
        write_start(out / "start", text := training_text(hotpotqa, longmemeval))
        write_examples(out, jaxmem.load_tokenizer(out / "start"), text)
    places = {"model": "start", "data.train": "train.jsonl", "data.held_out": "held_out.jsonl"}
    changes = [*TRAINING, f"steps={steps}", *(f"{k}={out / name}" for k, name in places.items())]
    model, articles = out / "run/model", write_articles(out / "articles", squad)
    with show_progress() as report:
        jaxmem.train(jaxmem.override(jaxmem.Training(), changes), out / "run", report=report)
        jaxmem.probe(articles[::2], out / "probe", model=model, report=report)
        recall = {"before": recall_accuracy(model)}
        for select, seed in [("high", 0), ("low", 0), *(("random", seed) for seed in range(5))]:
            pruned = out / f"{select}{seed}"
            jaxmem.prune(
                model,
                out / "probe",
                pruned,
                fraction=FRACTION,
                select=select,
                texts=articles[1::2],
                seed=seed,
                report=report,
            )
            recall[pruned.name] = recall_accuracy(pruned)
    write_text(out / "recall.json", json.dumps(recall, indent=1))
    print("Recall:", recall)


if __name__ == "__main__":
    tyro.cli(main)
