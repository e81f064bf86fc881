"""What each call on a stored memory costs as it grows, with a small random model.

    python -m experiments.store_costs --folder runs/store

So small a model adds next to nothing, which leaves the store's own share to be seen. The memory is
kept in the folder at each size. Run it on a quiet machine.
"""

import itertools
import json
import shutil
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import tyro

import jaxmem
from jaxmem.data.cache import keep_compilations
from jaxmem.data.episodes import Turn
from jaxmem.data.progress import show_progress
from jaxmem.data.recall import Recall, recall_episode
from jaxmem.data.records import Pair
from jaxmem.models.toy import write_toy_checkpoint

FILE, FACTS_IN_A_MESSAGE, REPEATS = 1000, 4, 21


def facts() -> Iterator[Turn]:
    """Each answers another question."""
    asked = set()
    for number in itertools.count():
        for turn in recall_episode(Recall(facts=12_000, split="train"), 0, number).turns:
            if turn.pair and turn.pair[0] not in asked:
                asked.add(turn.pair[0])
                yield turn


def grow(memory: jaxmem.Memory, turns: list[Turn]) -> None:
    """The facts as ready pairs, and again as messages that are not flushed."""
    for first in range(memory.show()["slots"]["used"], len(turns), FILE):
        some = turns[first : first + FILE]
        groups = (some[n : n + FACTS_IN_A_MESSAGE] for n in range(0, FILE, FACTS_IN_A_MESSAGE))
        texts = (" ".join(turn.text for turn in group) for group in groups)
        memory.observe(
            [{"role": "user", "content": x, "id": f"{first}-{n}"} for n, x in enumerate(texts)]
        )
        memory.learn_records({f"text:{first}": [Pair(*turn.pair) for turn in some if turn.pair]})


def milliseconds(call: Callable[[int], object]) -> float:
    """The median, so the first call's compiling is left out."""
    times = []
    for number in range(REPEATS):
        start = time.perf_counter()
        call(number)
        times.append(time.perf_counter() - start)
    return round(1000 * statistics.median(times), 1)


def costs(folder: Path, turns: list[Turn]) -> dict[str, float]:
    start = time.perf_counter()
    memory, file, ids, found = jaxmem.Memory.open(folder), folder.with_suffix(".json"), [], []
    opening, spread = time.perf_counter() - start, turns[:: len(turns) // REPEATS]

    def recall(number: int) -> None:
        text = " ".join(pair := spread[number].pair or ())
        found.append(any(x.text.endswith(text) for x in memory.recall(pair[0])))

    def learn_again(number: int) -> None:
        rows = [{"q": f"What is in box {n}?", "a": f"item {n or 100 + number}"} for n in range(100)]
        file.write_text(json.dumps(rows))
        memory.learn(file)

    pairs = [pair["pair_id"] for pair in memory.show()["pairs"]][:: len(turns) // REPEATS]
    return {
        "open": round(1000 * opening, 1),
        "recall": milliseconds(recall),
        "found": sum(found),
        "observe": milliseconds(lambda n: ids.extend(memory.observe(f"I have {n} hens."))),
        "forget a message": milliseconds(lambda n: memory.forget(ids[n])),
        "forget a pair": milliseconds(lambda n: memory.forget(pairs[n])),
        "learn again": milliseconds(learn_again),
    }


def main(folder: Path, sizes: tuple[int, ...] = (1_000, 10_000, 100_000)) -> None:
    keep_compilations()
    turns = list(itertools.islice(facts(), max(sizes)))
    if not (folder / "toy").exists():
        write_toy_checkpoint(folder / "toy", (turn.text for turn in turns[:12_000]), 0)
    for size in sizes:
        with show_progress() as report:
            grow(
                jaxmem.Memory.open(folder / str(size), folder / "toy", report=report), turns[:size]
            )
    for size in sizes:
        shutil.rmtree(folder / "copy", ignore_errors=True)
        print(
            size,
            costs(shutil.copytree(folder / str(size), folder / "copy"), turns[:size]),
            flush=True,
        )


if __name__ == "__main__":
    tyro.cli(main)
