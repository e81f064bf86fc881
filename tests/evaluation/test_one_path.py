"""What a benchmark measures is what a stored memory does."""

import json

import jax
import pytest

import jaxmem
from jaxmem.rollout.text_io import TextAgent
from tests import tiny
from tests.helpers import assert_close, dense, slots_of
from tests.samples import write_lines
from tests.store.samples import delta_of

TURNS = [
    ("Noor", "2026-03-02T09:00", "I swam yesterday."),
    ("Ines", "2026-03-01", "My van is green."),
    ("Noor", "2026-03-05", "I keep nine bees."),
]
QUESTIONS = ["When had Noor swam?", "Whose van, and whose bees?", "Why?"]
SHARED = ["span_tokens=48", "answering.evidence_tokens=96"]


@pytest.mark.parametrize("rule", ["gated", pytest.param("sgd", marks=pytest.mark.slow)])
def test_a_memory_and_an_evaluation_give_the_same_pairs_delta_and_answers(
    rule, checkpoint, tmp_path, monkeypatch
):
    settings = [*tiny.memory_settings(rule), *SHARED]
    memory = jaxmem.Memory.open(tmp_path / "memory", checkpoint, settings=settings)
    memory.observe([{"role": "user", "name": n, "time": t, "content": c} for n, t, c in TURNS])
    memory.flush()
    pairs = [(pair["question"], pair["answer"]) for pair in memory.show()["pairs"]]
    questions = [*QUESTIONS, pairs[0][0]]

    read, ask = [], TextAgent.ask
    monkeypatch.setattr(TextAgent, "ask", lambda *args: read.append(args[1]) or ask(*args))
    episode = {
        "turns": [{"speaker": name, "time": time, "text": text} for name, time, text in TURNS],
        "questions": [{"question": question, "answer": "?"} for question in questions],
    }
    jaxmem.evaluate(
        "episodes",
        tmp_path / "run",
        data=write_lines(tmp_path / "episode.jsonl", [episode]),
        model=checkpoint,
        agents=["weights-chat", "hybrid-chat"],
        settings=[s for s in settings if "context_tokens" not in s] + ["context_budget=144"],
    )
    rows = list(map(json.loads, (tmp_path / "run/predictions.jsonl").read_text().splitlines()))

    assert [note[:2] for note in read[0].notes] == pairs and len(pairs) > 2
    mine, theirs = read[0].state.memory.fast_weights, delta_of(memory)
    mine, theirs = (slots_of(x) if rule == "gated" else dense(x) for x in (mine, theirs))
    assert all(part.any() for part in jax.tree.leaves(theirs)) and theirs
    assert_close(mine, theirs)
    for agent in ("weights", "hybrid"):
        replies = memory.ask(questions, agent=agent)
        measured = [row for row in rows if row["agent"] == f"{agent}-chat"]
        assert [
            (row["prediction"], [line.strip() for line in row["evidence"]]) for row in measured
        ] == [(reply.answer, [evidence.text for evidence in reply.evidence]) for reply in replies]
        assert len({reply.answer for reply in replies}) > 1
    assert "yesterday (1 March 2026)" in "".join(measured[0]["evidence"])
