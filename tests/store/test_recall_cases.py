"""What a memory must find, or must not, after files are learned, edited, moved and forgotten."""

import json
import shutil
from pathlib import Path

import pytest

from tests.store.samples import files_in, pairs_of, write_chat, write_pairs

FOLDER = Path(__file__).parents[1] / "references/recall-cases"
CASES = json.loads((FOLDER / "expected.json").read_text("utf-8"))
ROOM = "answering.evidence_tokens=640"  # the test model's tokens are a third of a word


@pytest.mark.parametrize("name", CASES)
def test_case(name, new_memory, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FOLDER, tmp_path / "files"))
    memory = new_memory("memory", ROOM)
    for step in CASES[name]["steps"]:
        if "copy" in step:
            shutil.copy(step["copy"], step["over"])
        elif "move" in step:
            shutil.move(step["move"], step["to"])
        else:
            [(call, argument)] = step.items()
            getattr(memory, call)(argument)
    for check in CASES[name]["checks"]:
        if secret := check.get("absent_from_folder"):
            assert not any(secret.encode() in x for x in files_in(tmp_path / "memory").values())
            continue
        found = [evidence.text for evidence in memory.recall(check["recall"])]
        [(kind, parts)] = ((key, value) for key, value in check.items() if key != "recall")
        wanted = {"one_evidence_item_has_all": True, "no_evidence_item_has_all": False}[kind]
        assert any(all(part in text for part in parts) for text in found) == wanted, found


def test_an_unrelated_edit_leaves_a_correction_in_the_weights(new_memory, tmp_path):
    memory, old = new_memory(), write_pairs(tmp_path / "a.csv", {"Which code?": "4417"})
    memory.learn(old, write_pairs(tmp_path / "b.csv", {"Which code?": "9902"}))
    memory.learn(write_pairs(old, {"Which bin?": "green", "Which code?": "4417"}))
    assert memory.generate("Which code?", agent="weights") == "9902"
    assert [result.outcome for result in memory.learn(old)] == ["unchanged"]
    memory.learn(write_pairs(old, {"Which bin?": "green", "Which code?": "1234"}))
    assert memory.generate("Which code?", agent="weights") == "1234"


def test_the_later_hour_wins_whatever_was_read_last(new_memory, tmp_path):
    (tmp_path / "a.csv").write_text(
        "time,q,a\n2026-02-10 15:00,Which gate?,nine\n2026-02-10 09:00,Which gate?,two"
    )
    (memory := new_memory()).learn(tmp_path / "a.csv")
    assert memory.generate("Which gate?", agent="weights") == "nine"


def test_rows_that_differ_in_another_column_both_stand(new_memory, tmp_path):
    (memory := new_memory()).learn_text('{"q": "Which plan?", "a": "none"}')
    (tmp_path / "a.csv").write_text("Client,q,a\nAda,Which plan?,gold\nBo,Which plan?,tin")
    memory.learn(tmp_path / "a.csv")
    found = {evidence.text for evidence in memory.recall("plan")}
    assert {"Which plan? gold (Client: Ada)", "Which plan? tin (Client: Bo)"} <= found


def test_a_copy_is_another_source_and_a_folder_is_forgotten_whole(new_memory, tmp_path):
    (folder := tmp_path / "notes").mkdir()
    memory, first = new_memory(), write_pairs(folder / "a.csv", {"Who?": "Bo"})
    memory.learn(first)
    shutil.copy(first, folder / "b.csv")
    kept = memory.learn_text('{"q": "Why?", "a": "So"}')
    assert [result.outcome for result in memory.learn(folder)] == ["unchanged", "new"]
    assert memory.forget(folder) == str(folder) and pairs_of(memory) == [("Why?", "So")]
    memory.forget(kept.source)
    assert memory.show()["sources"] == []


def test_a_forgotten_message_returns_only_after_its_file_is_forgotten(new_memory, tmp_path):
    def said():
        return [message["content"] for message in memory.show()["messages"]]

    chat = [{"role": "assistant", "content": text} for text in ("one", "two", "three")]
    (memory := new_memory()).learn(path := write_chat(tmp_path / "a.jsonl", chat[1:2]))
    memory.forget("a.jsonl#1")
    memory.learn(write_chat(path, chat))
    assert said() == ["one", "three"]
    memory.forget(path)
    memory.learn(path)
    assert said() == ["one", "two", "three"]


def test_repeats_are_shown_once_at_their_latest_and_a_denial_is_no_repeat(new_memory):
    said = ["I like tea.", "I do not like tea.", *["I like tea!"] * 6]
    memory = new_memory("memory", ROOM)
    days = range(len(said), 0, -1)
    memory.observe(
        [{"role": "user", "content": said[n - 1], "time": f"2025-04-0{n}"} for n in days]
    )
    assert [evidence.text for evidence in memory.recall("tea")] == [
        "[2 April 2025] User: I do not like tea.",
        "[8 April 2025] User: I like tea!",
    ]


def test_answers_that_a_file_gives_together_are_all_in_the_weights(new_memory, tmp_path):
    (tmp_path / "a.csv").write_text("q,a\nWhich pet?,cat\nWhere?,Oslo\nWhich pet?,dog")
    (memory := new_memory()).learn(tmp_path / "a.csv")
    assert memory.generate("Which pet?", agent="weights") == "cat, dog"
    memory.learn(write_pairs(tmp_path / "b.csv", {"Which pet?": "hen"}))
    assert memory.generate("Which pet?", agent="weights") == "hen"
