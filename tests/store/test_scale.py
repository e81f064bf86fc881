"""A memory that is too large to rank whole, and work that follows the change."""

import pytest

from jaxmem.store import database
from tests.store.samples import write_pairs

BOXES = {f"What is in box {n}?": f"item {n * 37}" for n in range(100, 250)}


@pytest.fixture
def large(new_memory, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxmem.store.search._BLOCK", 32)
    memory = new_memory("memory", "answering.evidence_tokens=640")
    old = {"Where does Noor live?": "Oslo", "How many children has Bo?": "two"}
    memory.learn(write_pairs(tmp_path / "old.csv", old), write_pairs(tmp_path / "boxes.csv", BOXES))
    memory.learn(write_pairs(tmp_path / "new.csv", {"Where does Noor live now?": "Lima"}))
    return memory


def test_a_shortlist_answers_as_the_whole_memory_does(large, monkeypatch):
    def answers():
        best = [[x.text for x in large.recall(question)] for question in ("Noor", "Any kids?")]
        asked = ["Where does Noor live?", *list(BOXES)[::40]]
        return best, [reply.answer for reply in large.ask(asked, agent="weights")]

    whole = answers()
    monkeypatch.setattr("jaxmem.store.recalling.WHOLE", 8)
    monkeypatch.setattr("jaxmem.store.search._HITS", 4)
    (noor, kids), written = answers()
    assert written == whole[1] == ["Lima", *list(BOXES.values())[::40]]
    assert "Where does Noor live now? Lima" in noor and "Oslo" not in "".join(noor)
    assert "How many children has Bo? two" in kids


def test_a_change_reads_and_writes_only_what_it_touches(large, tmp_path, monkeypatch):
    read, written, rows, write = [], [], database.Database.rows, type(large._writer)._write_slots
    monkeypatch.setattr(
        database.Database, "rows", lambda *x: read.extend(found := rows(*x)) or found
    )
    monkeypatch.setattr(
        type(large._writer), "_write_slots", lambda *x: written.extend(x[2]) or write(*x)
    )
    large.observe("Hello.")
    large.forget("new.csv")
    large.learn(write_pairs(tmp_path / "old.csv", {"Where does Noor live?": "Oslo", "Who?": "Bo"}))
    assert written == [("Where does Noor live?", "Oslo"), ("Who?", "Bo")]
    assert not any(row.source.endswith("boxes.csv") for row in read)
