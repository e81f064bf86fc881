"""What the commands on a stored memory cost, each as a process of its own.

    python -m experiments.memory_costs scale   # a small random model, on longer and longer chats
    python -m experiments.memory_costs ask     # a real model, beside transformers with PEFT

Run it on a quiet machine. `ask` needs the extra `peers`. With JAXMEM_CACHE set to an empty
folder, its first two figures include calibration and compilation.
"""

import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import tyro

from jaxmem.data.episodes import Turn
from jaxmem.data.files import write_text
from jaxmem.data.hub import DEFAULT_MODEL, checkpoint_folder
from jaxmem.data.recall import Recall, recall_episode
from jaxmem.models.toy import write_toy_checkpoint

MESSAGES, FACTS_EACH = 600, 4  # a little more than a LoCoMo conversation's turns and words
JAXMEM = Path(sys.executable).with_name("jaxmem")
PEFT = """
import sys
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

_, checkpoint, adapter, question = sys.argv
base = AutoModelForCausalLM.from_pretrained(checkpoint, dtype="float32")
model = PeftModel.from_pretrained(base, adapter)
tokenizer = AutoTokenizer.from_pretrained(checkpoint)
chat = [{"role": "user", "content": question}]
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
print(tokenizer.decode(model.generate(**prompt, max_new_tokens=128, do_sample=False)[0]))
"""


def facts() -> Iterator[Turn]:
    for number in itertools.count():
        yield from recall_episode(Recall(facts=4096, split="train"), 0, number).turns


def write_files(folder: Path, messages: int, facts_each: int) -> list[Path]:
    """A chat, and its facts as ready pairs, so that even a random model has much to write."""
    source = facts()
    groups = [list(itertools.islice(source, facts_each)) for _ in range(messages)]
    files: dict[str, list[dict[str, Any]]] = {
        "chat": [{"role": "user", "content": " ".join(t.text for t in group)} for group in groups],
        "pairs": [{"q": t.pair[0], "a": t.pair[1]} for group in groups for t in group if t.pair],
    }
    for name, rows in files.items():
        write_text(folder / f"{name}.json", json.dumps(rows))
    return [folder / f"{name}.json" for name in files]


def measure(label: str, *command: object) -> None:
    """Runs one command, and prints its seconds and its peak memory."""
    start = time.monotonic()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{label} failed.")
    seconds, gigabytes = time.monotonic() - start, usage.ru_maxrss * 1024 / 1e9
    print(f"{label}: {seconds:.1f} s, {gigabytes:.2f} GB", flush=True)


def scale(sizes: Sequence[int] = (1, 3, 10)) -> None:
    """Learn and ask at each multiple of a LoCoMo conversation."""
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        write_toy_checkpoint(root / "toy", (t.text for t in itertools.islice(facts(), 4096)), 0)
        for size in (0, *sizes):  # the first fills the cache, so that no other pays for it
            folder, name = root / f"{size}", f"{size}x" if size else "warm-up"
            files = write_files(folder, MESSAGES * size or 32, FACTS_EACH)
            shared = "--memory", folder / "memory", "--model", root / "toy"
            measure(f"{name} learn", JAXMEM, "learn", *files, *shared)
            measure(f"{name} ask", JAXMEM, "ask", "Where does Ada live?", *shared)


def ask(model: str = DEFAULT_MODEL) -> None:
    """Learn 32 messages, then put three questions to each reader, in a new process every time."""
    checkpoint = checkpoint_folder(model, weights=True)
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        chat, pairs = write_files(root, 32, 1)
        shared = "--memory", root / "memory", "--model", model
        first, *asked = (pair["q"] for pair in json.loads(pairs.read_text())[:4])
        measure("learn", JAXMEM, "learn", chat, *shared)
        measure("first ask", JAXMEM, "ask", first, *shared)
        measure("export", JAXMEM, "export", "--out", root / "adapter", *shared)
        for question in asked:
            for agent in ("hybrid", "weights"):
                measure(agent, JAXMEM, "ask", question, "--agent", agent, *shared)
            measure("PEFT", sys.executable, "-c", PEFT, checkpoint, root / "adapter", question)


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({"scale": scale, "ask": ask})
