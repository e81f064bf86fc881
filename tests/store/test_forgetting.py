import io
import re
import shutil
import sqlite3
import stat

import numpy as np
import pytest

import jaxmem
from jaxmem.cli.main import main
from jaxmem.store.folder import MemoryFolder
from jaxmem.store.log import Entry, Source
from tests.helpers import slots_of
from tests.store.samples import CHAT, PAIRS, delta_of, files_in, pairs_of, write_chat, write_pairs

NOTES = "The bins go out on Monday.\n\nThe alarm is zq7731.\n"


def texts(memory):
    shown = memory.show()
    return [item["content"] for item in shown["messages"] + shown["passages"]]


def stored(folder):
    return b"".join(files_in(folder).values())


@pytest.mark.parametrize("name", ["home.md", "sub/home.md", "2025-03-01 flat.md"])
@pytest.mark.parametrize(
    ("more", "added"),
    [("", []), ("\nRui has a key.\n", ["Rui has a key."]), ("Rui has a key.", ["Rui has a key."])],
    ids=["same", "new paragraph", "longer paragraph"],
)
def test_a_forgotten_passage_stays_out_when_its_file_grows_or_moves(
    name, more, added, new_memory, tmp_path
):
    (old := tmp_path / "home.md").write_text(NOTES)
    (memory := new_memory()).learn(old)
    memory.forget(*memory.about("alarm"))
    old.unlink(), (tmp_path / "sub").mkdir()
    for last in ([], ["The van is green."]):
        (new := tmp_path / name).write_text("\n\n".join([NOTES + more, *last]))
        memory.learn(new)
        assert texts(memory) == ["The bins go out on Monday.", *added, *last]
    assert [source["source"] for source in memory.show()["sources"]] == [str(new)]
    assert b"7731" not in stored(tmp_path / "memory")


def test_a_file_from_the_same_template_is_not_a_move(new_memory, tmp_path):
    memory, template = new_memory(), "Standup.\n\nAll were there.\n\n"
    (monday := tmp_path / "monday.md").write_text(f"{template}Ada is ill.\n\nThe alarm is zq7731.")
    memory.learn(monday), memory.forget(*memory.about("alarm")), monday.unlink()
    (tuesday := tmp_path / "tuesday.md").write_text(f"{template}The alarm is zq7731.\n\nBo left.")
    assert memory.learn(tuesday)[0].outcome == "new"
    assert {"Ada is ill.", "Bo left."} < set(texts(memory)) and not memory.about("alarm")


def test_the_same_words_may_be_said_of_someone_else(new_memory, tmp_path):
    (path := tmp_path / "a.md").write_text("# Marit\nAllergic to sesame.\n")
    (memory := new_memory()).learn(path)
    memory.forget(*memory.about("sesame"))
    path.write_text("# Tom\nAllergic to sesame.\n" + path.read_text())
    memory.learn(path)
    assert [x.text for x in memory.recall("sesame") if "ic to" in x.text] == [
        "Tom: Allergic to sesame."
    ]


@pytest.mark.parametrize(
    ("before", "after", "left"),
    [
        (
            "|who|code|\n|-|-|\n|Rui|4417|",
            "|who|code|town|\n|-|-|-|\n|Rui|4417|Porto|",
            "town: Porto",
        ),
        ("- [ ] Tell Rui the code 4417", "- [x] Tell Rui the code 4417\n\nDone.", "Done."),
        ("The safe with code 4417 holds:", "The safe with code 4417 holds:\n\n- gold", "gold"),
        ("## Door code 4417", "## Door code 4417\n\nIt sticks.", "It sticks."),
        ("---\npin: 4417\n---\n", "---\npin: 4417\n---\n\nOther.", "Other."),
        ("The code in\nPorto is 4417.", "We moved. The code\nin Porto is\n4417.", "We moved."),
        ("1. Buy milk\n2. Code is 4417", "1. Wake up\n2. Buy milk\n3. Code is 4417", "Wake up"),
    ],
)
def test_what_was_forgotten_stays_out_after_an_edit_around_it(
    before, after, left, new_memory, tmp_path
):
    (path := tmp_path / "a.md").write_text(before)
    (memory := new_memory()).learn(path)
    memory.forget(*memory.about("4417"))
    path.write_text(after)
    memory.learn(path)
    [text] = texts(memory)
    assert text.endswith(left) and not re.search(rb"\b4417\b", stored(tmp_path / "memory"))


def test_front_matter_leaves_the_passages_that_it_heads(new_memory, tmp_path):
    (path := tmp_path / "a.md").write_text("---\ntitle: Home\npin: zq7731\n---\n\nOther.")
    (memory := new_memory()).learn(path)
    memory.forget(memory.show()["passages"][0]["id"])
    assert memory.recall("Other")[0].text == "Home: Other."
    assert b"zq7731" not in stored(tmp_path / "memory")


def test_a_copy_lacks_what_was_forgotten_and_a_renamed_file_has_its_new_title(new_memory, tmp_path):
    (old := tmp_path / "Alice.md").write_text(NOTES)
    (memory := new_memory()).learn(old)
    memory.forget(*memory.about("alarm"))
    memory.learn(shutil.copy(old, tmp_path / "copy.md"))
    assert not memory.about("alarm")
    memory.forget("copy.md"), old.unlink()
    (new := tmp_path / "Bruno.md").write_text(f"{NOTES}\nAllergic to nuts.")
    memory.learn(new)
    assert [x.text for x in memory.about("Bruno")] == texts(memory) != [] and len(
        texts(memory)
    ) == 2


def test_about_does_not_match_the_time_of_a_message(new_memory):
    said = ["My cat is Quillon.", "I have surgery in December."]
    (memory := new_memory()).observe(
        [{"role": "user", "content": x, "time": "2025-12-01"} for x in said]
    )
    assert [x.text for x in memory.about("December")] == said[1:] and not memory.about("2025")


def test_one_pair_goes_and_an_older_answer_returns(new_memory, files, tmp_path):
    (memory := new_memory()).learn(files.pairs, files.other, files.chat)
    ids = {pair["answer"]: pair["pair_id"] for pair in memory.show()["pairs"]}
    [*_, extracted] = pairs_of(memory)
    _, _, keys, values = max(slots_of(delta_of(memory)).values(), key=lambda slot: len(slot[2]))
    assert values[0, :8].tobytes() in stored(tmp_path / "memory")
    memory.forget(ids["Cy"], ids[extracted[1]])
    assert memory.generate("Who keeps bees?", agent="weights") == "Ada"
    write_pairs(files.other, {"Who keeps bees?": "Cy", "Which bin?": "green"})
    memory.learn(files.other)
    assert {("Who keeps bees?", "Cy"), extracted}.isdisjoint(pairs_of(memory))
    assert ("Which bin?", "green") in pairs_of(memory) and CHAT[2]["content"] in texts(memory)
    memory.forget(files.pairs, files.other, files.chat)
    assert not any(x[:8].tobytes() in stored(tmp_path / "memory") for x in (*keys, *values))


def test_no_deleted_word_is_left_in_a_database_of_many_pages(new_memory, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxmem.store.search._BLOCK", 64)
    rng, folder, held, gone = np.random.default_rng(0), new_memory().opened.folder, [], set()
    for _ in range(30):
        with folder.writing() as db:
            db.set_source(Source("chat"))
            words = ["".join(rng.choice(list("bcdfghklmnpqrtvwxz"), 14)) for _ in range(60)]
            db.add(
                "chat", None, [Entry(w + " and" * rng.integers(60), "user", id=w) for w in words]
            )
        with folder.writing() as db:
            rows = [row for row in db.rows() if rng.random() < 0.2]
            db.remove(rows)
        gone |= {row.entry.id for row in rows}
        held = [word for word in held + words if word not in gone]
    data = stored(tmp_path / "memory")
    # The index stores a word without the letters that it shares with the word before.
    assert len(gone) > 1000 and not any(word[4:].encode() in data for word in gone)
    assert all(len(new_memory().about(word)) == 1 for word in held[::20])


def test_a_change_that_was_rolled_back_leaves_no_word(new_memory, tmp_path):
    (memory := new_memory()).observe("Kept.")
    memory.forget(*memory.observe("Room for more. " * 9999))
    with memory.opened.writing() as db:
        db.execute("PRAGMA cache_size = 5")  # so that it spills, as a large one does
        db.add("chat", None, [Entry("The alarm is zq7731. " * 999, "user")] * 3)
        assert b"zq7731" in stored(tmp_path / "memory")
        db.connection.rollback()
    assert b"zq7731" not in stored(tmp_path / "memory")


@pytest.mark.parametrize(("typed", "left"), [("y\n", 1), ("n\n", 3), ("", 3)])
def test_about_shows_what_it_would_remove_and_asks(
    typed, left, new_memory, tmp_path, capsys, monkeypatch
):
    (memory := new_memory()).observe(CHAT)
    monkeypatch.setattr("sys.stdin", io.StringIO(typed))
    main(["forget", "--about", "my quillon", "--memory", str(tmp_path / "memory")])
    out = capsys.readouterr().out
    assert "chat#m1: My cat" in out and "chat#m2" in out and "locker" not in out
    assert len(texts(memory)) == left


def test_the_folder_is_private(new_memory, files, tmp_path):
    def modes(*_):
        folder = tmp_path / "above"
        seen.update(
            (x.is_dir(), stat.S_IMODE(x.stat().st_mode)) for x in (folder, *folder.rglob("*"))
        )

    seen = set()
    memory = new_memory("above/memory", rule="graft", report=modes)
    memory.learn(files.chat), memory.user("noor").observe("Hello."), modes()
    assert seen == {(True, 0o700), (False, 0o600)}


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: b"not a database" * 500,
        lambda data: data.replace(b"7731", b"7732"),
        lambda data: data[:3072] + bytes(8192) + data[11264:],
    ],
    ids=["empty", "cut", "other file", "one digit", "zeroed pages"],
)
def test_a_damaged_store_is_noticed_and_never_saved_over(damage, new_memory, tmp_path):
    new_memory().observe(CHAT)
    (path := tmp_path / "memory/memory.db").write_bytes(damage(path.read_bytes()))
    before = files_in(tmp_path / "memory")
    with pytest.raises(jaxmem.InputError, match=r"memory\.db is damaged"):
        new_memory().observe("Hello.")
    assert files_in(tmp_path / "memory") == before
    path.unlink()
    with pytest.raises(jaxmem.InputError, match=r"memory\.db is missing"):
        new_memory()


def test_damaged_slots_are_noticed_and_rewritten(new_memory, files, tmp_path):
    (memory := new_memory()).learn(files.pairs)
    with sqlite3.connect(MemoryFolder(tmp_path / "memory").database) as connection:
        connection.execute("UPDATE tensors SET key = zeroblob(length(key)) WHERE number = 1")
    with pytest.raises(jaxmem.InputError, match="jaxmem rewrite"):
        memory.recall("bees")
    memory.rewrite()
    assert [x.answer for x in memory.ask(list(PAIRS), agent="weights")] == list(PAIRS.values())


def test_input_past_a_limit_is_refused_before_the_model_runs(new_memory, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxmem.store.database.MOST_ENTRIES", 4)
    stages = []
    (memory := new_memory(report=lambda stage, *_: stages.append(stage))).observe(CHAT)
    for call, argument, limit in [
        (memory.learn, write_chat(tmp_path / "a.jsonl", CHAT[:2]), "up to 4 messages"),
        (memory.observe, [{"role": "user", "content": x} for x in "ab"], "up to 4 messages"),
        (memory.observe, "x" * 1_000_001, "1,000,000 characters"),
        (memory.recall, "x" * 20_001, "20,000 characters"),
    ]:
        with pytest.raises(jaxmem.InputError, match=limit):
            call(argument)
    memory.observe("The fourth.")
    assert not stages and len(texts(memory)) == 4
