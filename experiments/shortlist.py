"""What ranking a shortlist loses against ranking a whole memory, by LoCoMo's gold turns.

    python -m experiments.shortlist --data locomo10.json

Four conversations go into one memory, with no pairs, so no model runs.
"""

import tempfile
from pathlib import Path
from unittest.mock import patch

import tyro

import jaxmem
from jaxmem.data.locomo import read_locomo
from jaxmem.data.records import Message


def main(data: Path, names: tuple[str, ...] = ("conv-41", "conv-42", "conv-43", "conv-44")) -> None:
    episodes = [episode for episode in read_locomo(data) if episode.id in names]
    turns = [turn for episode in episodes for turn in episode.turns]
    questions = [x for episode in episodes for x in episode.questions if x.evidence][::3]
    with tempfile.TemporaryDirectory() as folder:
        memory = jaxmem.Memory.open(folder)
        said = [
            {"role": "user", "name": x.speaker, "time": x.time, "content": x.text} for x in turns
        ]
        ids = dict(zip(turns, memory.observe(said), strict=True))
        for name, whole in [("whole", len(turns)), ("shortlist", 0)]:
            with patch("jaxmem.store.recalling.WHOLE", whole):
                found = memory.replier.recall(
                    [Message("user", x.text) for x in questions], "retrieval"
                )
            shares = [
                sum(ids[turn] in {x.id for x in some.evidence} for turn in q.evidence)
                / len(q.evidence)
                for q, some in zip(questions, found, strict=True)
            ]
            print(f"{name}: {sum(shares) / len(shares):.1%} of the gold turns are shown")
    print(f"{len(turns)} turns, {len(questions)} questions")


if __name__ == "__main__":
    tyro.cli(main)
