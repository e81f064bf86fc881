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
from jaxmem.data.files import read_json, write_text
from jaxmem.data.json_records import read_records
from jaxmem.data.progress import show_progress
from jaxmem.models.config_json import decoder_config
from jaxmem.models.decoder import Decoder, random_model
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
TRAINING = ["objective=sft", "batch=16", "micro_batch=4", "learn.model=4e-3", "save_every=100"]
TRAINING += ["evaluate_every=100", "optimizer.warmup_steps=40", "optimizer.weight_decay=0.05"]
STEPS = {"lists": 500, "mixed": 800}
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
    config = decoder_config(CONFIG)
    tensors = dict(random_model(config, jax.random.key(0)).tensors())

    def source(name: str, shape: tuple[int, ...]) -> jax.Array:
        """Layers start quiet, or their noise would drown the embedding."""
        return tensors[name] * (0.02 if "out_proj" in name or "down_proj" in name else 1)

    write_tensors(Decoder(config, source, scan_layers=False), folder)


def recall_task(tokenizer: Any, pairs: int, rng: random.Random) -> list[list[int]]:
    """Keys that are each followed by a value, and then the same pairs in three other orders."""
    words = [n for n, s in tokenizer.spellings.items() if s[:1] == " " and s[1:].isalpha()]
    keys, values = words[-2 * WORDS : -WORDS], words[-WORDS:]
    told = [(key, rng.choice(values)) for key in rng.sample(keys, pairs)]
    asked = [pair for _ in range(3) for pair in rng.sample(told, pairs)]
    return [list(itertools.chain(*part)) for part in (told, asked)]


def write_examples(folder: Path, examples: list[list[str]]) -> None:
    """Each is a text to read, and one to predict."""
    random.Random(0).shuffle(examples)
    roles = "user", "assistant"
    chats = [[{"role": r, "content": c} for r, c in zip(roles, x, strict=True)] for x in examples]
    lines = [json.dumps({"messages": chat}) for chat in chats]
    write_text(folder / "held_out.jsonl", "\n".join(lines[:64]))
    write_text(folder / "train.jsonl", "\n".join(lines[64:]))


def write_stages(out: Path, tokenizer: Any, text: str) -> None:
    """Short lists alone come first. Among text, the model is slow to discover recall."""
    ids, rng = tokenizer.encode(text), random.Random(0)

    def lists(count: int, sizes: list[int]) -> list[list[str]]:
        tasks = (recall_task(tokenizer, rng.choice(sizes), rng) for _ in range(count))
        return [list(map(tokenizer.decode, task)) for task in tasks]

    write_examples(out / "lists", lists(5000, [2, 4, 8]))
    pieces = (tokenizer.decode(ids[n : n + LENGTH - 8]) for n in range(0, len(ids), LENGTH - 8))
    texts = [["", piece] for piece in pieces if 1 < len(tokenizer.encode(piece)) <= LENGTH]
    write_examples(out / "mixed", texts + lists(len(texts) // 3, [8, 16, 32]))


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
) -> None:
    model, articles = out / "start", write_articles(out / "articles", squad)
    if not (out / "mixed/train.jsonl").exists():
        write_start(model, text := training_text(hotpotqa, longmemeval))
        write_stages(out, jaxmem.load_tokenizer(model), text)
    with show_progress() as report:
        for stage, steps in STEPS.items():
            data = [f"data.{split}={out / stage / split}.jsonl" for split in ("train", "held_out")]
            changes = [*TRAINING, f"steps={steps}", f"model={model}", *data]
            config, run = jaxmem.override(jaxmem.Training(), changes), out / stage / "run"
            jaxmem.train(config, run, report=report)
            model = run / "model"
        jaxmem.probe(articles[::2], out / "untrained", model=out / "start", report=report)
        jaxmem.probe(articles[::2], out / "probe", model=model, report=report)
        print(f"before: recall {recall_accuracy(model):.1%}")
        selections = [("high", 0), ("low", 0), *(("random", seed) for seed in range(5))]
        for per_layer, (select, seed) in itertools.product([False, True], selections):
            pruned = out / f"{select}{seed}{'-per-layer' * per_layer}"
            if not (pruned / "config.json").exists():
                jaxmem.prune(
                    model,
                    out / "probe",
                    pruned,
                    fraction=FRACTION,
                    select=select,
                    texts=articles[1::2],
                    settings=jaxmem.Pruning(per_layer=per_layer),
                    seed=seed,
                    report=report,
                )
            row = read_json(pruned / "prune.json")["after"][select]
            costs = "perplexity {perplexity:.1f}, {state_bytes} bytes, speed {speedup:.2f}"
            print(f"{pruned.name}: recall {recall_accuracy(pruned):.1%}, {costs.format(**row)}")


if __name__ == "__main__":
    tyro.cli(main)
