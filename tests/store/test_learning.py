import json
import shutil
from pathlib import Path

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

import jaxmem
from jaxmem.store.folder import MemoryFolder
from tests import tiny
from tests.store.samples import (
    CHAT,
    OTHER_PAIRS,
    PAIRS,
    files_in,
    logits_of,
    pairs_of,
    unfinished_slots,
    write_chat,
    write_pairs,
)

VERSION_1 = Path(__file__).parents[1] / "references/memory-v1"


def answers(memory, questions):
    return [reply.answer for reply in memory.ask(list(questions), agent="weights")]


def test_the_weights_alone_answer_and_a_later_file_corrects_them(new_memory, files):
    memory = new_memory()
    assert not set(answers(memory, PAIRS)) & set(PAIRS.values())
    memory.learn(files.pairs)
    assert answers(memory, PAIRS) == list(PAIRS.values())
    memory.learn(files.other)
    assert answers(memory, PAIRS | OTHER_PAIRS) == list((PAIRS | OTHER_PAIRS).values())
    found = [evidence.text for evidence in memory.recall("Who keeps bees?")]
    assert [text for text in found if "bees" in text] == ["Who keeps bees? Cy"]


def test_an_unchanged_file_changes_nothing_however_it_is_saved(new_memory, files, tmp_path):
    memory = new_memory()
    memory.learn(files.notes, files.pairs)
    before = files_in(tmp_path / "memory")
    files.notes.write_bytes(files.notes.read_text().replace("\n", "\r\n").encode("utf-16"))
    assert [result.outcome for result in memory.learn(files.notes)] == ["unchanged"]
    assert files_in(tmp_path / "memory") == before


def test_a_changed_file_is_forgotten_and_learned_anew(new_memory, files, assert_same):
    memory, fresh = new_memory(), new_memory("fresh")
    memory.learn(files.pairs, files.notes)
    write_pairs(files.pairs, OTHER_PAIRS)
    assert memory.learn(files.pairs) == [(str(files.pairs), "changed", 2)]
    fresh.learn(files.notes, files.pairs)
    assert_same(memory, fresh)


def test_one_bad_file_keeps_all_of_a_call_out(new_memory, files):
    memory = new_memory()
    files.other.write_text("question,answer\nWho?,\n")
    with pytest.raises(jaxmem.InputError, match="line 2: there is no answer"):
        memory.learn(files.pairs, files.other)
    assert memory.show()["sources"] == []


@pytest.mark.parametrize(
    "rule", ["gated", "graft", *(pytest.param(r, marks=pytest.mark.slow) for r in ("ridge", "sgd"))]
)
def test_forgetting_gives_the_memory_that_never_saw_it(
    rule, new_memory, files, assert_same, tmp_path, model, tokenizer
):
    memory, innocent = new_memory("memory", rule=rule), new_memory("other", rule=rule)
    memory.learn(files.pairs, files.chat, files.other)
    before = logits_of(memory, model, tokenizer)
    assert any(pair["id"] == "m3" for pair in memory.show()["pairs"])
    assert memory.forget("chat.jsonl#m3") == f"{files.chat}#m3"
    memory.forget(files.other)

    innocent.learn(files.pairs, write_chat(tmp_path / "short.jsonl", CHAT[:2]))
    assert_same(memory, innocent)
    assert np.abs(logits_of(memory, model, tokenizer) - before).max() > 1e-2
    stored = files_in(tmp_path / "memory")
    assert len(stored) == 2 + (rule != "gated")  # which has its weights in the database
    for secret in (b"7731", b"locker", b"the code", b"other.csv"):
        assert not any(secret in data for data in stored.values())


def test_forgetting_everything_leaves_no_weights(new_memory, files, tmp_path):
    memory = new_memory()
    memory.learn(files.pairs)
    memory.forget("pairs.csv")
    assert memory.fast_weights() == {}
    with memory.opened.reading() as db:
        tables = "sources", "entries", "lookups", "slots", "tensors"
        assert [db.value(f"SELECT count(*) FROM {name}") for name in tables] == [0] * 5
        assert db.value("SELECT group_concat(name) FROM header") == "memory"  # and not the gate
        assert db.value("PRAGMA freelist_count") == 0
    assert not any(b"bees" in data for data in files_in(tmp_path / "memory").values())


def test_forget_also_removes_what_an_interrupted_learn_left(new_memory, tmp_path):
    def interrupt(stage, done, total):
        if (stage, done) == ("writing", 1):
            raise KeyboardInterrupt

    many = [{"q": f"What is in box {n}?", "a": "quartz"} for n in range(70)]
    path = write_chat(tmp_path / "many.jsonl", [*CHAT, *many])
    with pytest.raises(KeyboardInterrupt):
        new_memory(report=interrupt).learn(path)
    left, memory = files_in(tmp_path / "memory"), new_memory()
    assert (
        unfinished_slots(memory) == 64
        and not memory.ask("What is in box 1?", agent="weights")[0].known
    )
    with pytest.raises(jaxmem.InputError, match="nothing to forget"):
        memory.forget("a slip of the pen")
    assert len(left) == 3 and files_in(tmp_path / "memory") == left
    assert memory.forget(path) == str(path)
    assert len(left := files_in(tmp_path / "memory")) == 2 and b"quartz" not in b"".join(
        left.values()
    )

    writes = []
    with pytest.raises(KeyboardInterrupt):
        new_memory(report=interrupt).learn(path)
    new_memory(report=lambda stage, _, total: writes.extend([total] * (stage == "writing"))).learn(
        path
    )
    assert writes == [1] and not unfinished_slots(memory)


def test_every_message_has_an_id_of_its_own_that_show_lists(new_memory, tmp_path):
    memory = new_memory()
    memory.learn(write_chat(tmp_path / "two.jsonl", [m | {"id": 1} for m in CHAT]))
    memory.forget("two.jsonl#1")
    assert [(m["id"], m["content"]) for m in memory.show()["messages"]] == [
        ("1~2", CHAT[1]["content"]),
        ("1~3", CHAT[2]["content"]),
    ]


def test_an_empty_memory_takes_any_model_and_a_moved_one_is_recorded(
    new_memory, checkpoint, tmp_path
):
    jaxmem.Memory.open(tmp_path / "memory", VERSION_1 / "model")
    new_memory().observe("Hello.")
    moved = shutil.copytree(checkpoint, tmp_path / "moved")
    jaxmem.Memory.open(tmp_path / "memory", moved).observe("Again.")
    assert jaxmem.Memory.open(tmp_path / "memory").show()["model"] == str(moved)


def test_a_name_to_forget_must_mean_one_thing(new_memory, files, tmp_path):
    memory = new_memory()
    (tmp_path / "old").mkdir()
    memory.learn(files.pairs, write_pairs(tmp_path / "old/pairs.csv", OTHER_PAIRS))
    with pytest.raises(jaxmem.InputError, match=r"could be .*pairs\.csv or .*old/pairs\.csv"):
        memory.forget("pairs.csv")
    with pytest.raises(jaxmem.InputError, match=r"pair\.csv.*pairs\.csv"):
        memory.forget("pair.csv")
    memory.forget("old/pairs.csv")
    assert pairs_of(memory) == list(PAIRS.items())


def test_lost_or_damaged_weights_are_made_again(new_memory, files, tmp_path, assert_same):
    memory = new_memory(rule="graft")
    memory.learn(files.pairs)
    [path] = (tmp_path / "memory/weights").iterdir()
    whole = path.read_bytes()
    for damaged in (whole[:1000], whole[:-5000] + bytes(5000)):
        path.write_bytes(damaged)
        assert_same(new_memory(rule="graft"), memory)
        assert path.read_bytes() == whole


def test_a_long_pair_is_reported_and_kept_whole_as_a_note(new_memory, tmp_path, warnings):
    memory, long = new_memory(), "very " * 70 + "long"
    memory.learn(write_pairs(tmp_path / "long.csv", {"How long?": long, **PAIRS}))
    assert "kept as a note" in warnings.text and "How long?" in warnings.text
    assert pairs_of(memory)[0] == ("How long?", long)
    assert answers(memory, PAIRS) == list(PAIRS.values())


def test_a_memory_grows_and_keeps_its_oldest_facts(new_memory, files, tmp_path):
    memory = new_memory()
    memory.learn(files.pairs)
    many = {f"What is in box {n}?": f"item {n * 37}" for n in range(70)}
    memory.learn(write_pairs(tmp_path / "many.csv", many))
    assert memory.show()["slots"] == {"used": 73, "capacity": 73, "evicted": 0}
    assert answers(memory, PAIRS) == list(PAIRS.values())


def test_a_full_graft_says_so_and_keeps_the_newest(new_memory, files, tmp_path, warnings):
    memory = new_memory("memory", rule="graft")
    many = {f"What is in box {n}?": f"item {n * 37}" for n in range(60)}
    memory.learn(write_pairs(tmp_path / "many.csv", many), files.pairs)
    slots = memory.show()["slots"]
    assert slots["used"] == slots["capacity"] == 152 and slots["evicted"] > 0
    assert "The weights are full" in warnings.text
    assert "What is in box 10? item 370" in [e.text for e in memory.recall("box 10")]


def test_another_model_other_settings_and_a_newer_format_are_refused(
    new_memory, files, checkpoint, tmp_path
):
    new_memory().learn(files.pairs)
    folder, moved = tmp_path / "memory", shutil.copytree(checkpoint, tmp_path / "moved")
    before = files_in(folder)
    assert pairs_of(jaxmem.Memory.open(folder, moved)) == list(PAIRS.items())
    with (moved / "model.safetensors").open("r+b") as file:
        file.seek(-4, 2)
        file.write(b"\0\0\0\0")
    with pytest.raises(jaxmem.InputError, match="moved is another model"):
        jaxmem.Memory.open(folder, moved)
    with pytest.raises(jaxmem.InputError, match="written with rule = 'gated', not 'ridge'"):
        new_memory("memory", rule="ridge")
    assert files_in(folder) == before

    with (place := MemoryFolder(folder)).writing() as db:
        header = db.header()
        db.set_header(replace(header, settings=header.settings | {"sgd.optimizer": "os:getcwd"}))
    with pytest.raises(jaxmem.InputError, match="one of Optax's"):
        jaxmem.Memory.open(folder)
    place.manifest.write_text(json.dumps({"format": 3}))
    with pytest.raises(jaxmem.InputError, match=r"format 3.*Upgrade"):
        jaxmem.Memory.open(folder)


@pytest.mark.parametrize(
    ("setting", "need"),
    [
        ("graft.neurons=8", "rule=graft"),
        ("extractor.model=large", "--extractor URL"),
        ("answering.sampler.top_k=5", "temperature above 0"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(setting, need, new_memory, tmp_path):
    with pytest.raises(
        jaxmem.InputError, match=f"{setting.partition('=')[0]} would have no effect.*{need}"
    ):
        new_memory("memory", setting)
    assert not (tmp_path / "memory").exists()


@pytest.mark.parametrize("name", ["thesis.txt", "memory.json"])
def test_a_folder_of_other_things_is_left_alone(name, new_memory, tmp_path):
    (path := tmp_path / "memory" / name).parent.mkdir()
    path.write_text("{}")
    with pytest.raises(jaxmem.InputError, match=r"not a memory|layout of a jaxmem memory"):
        new_memory()
    assert list(path.parent.iterdir()) == [path] and path.read_text() == "{}"


def test_a_memory_of_format_1_opens_whole(new_memory, tmp_path):
    """Never make this fixture again: it stands for the folders that users have."""
    folder, model = shutil.copytree(VERSION_1 / "memory", tmp_path / "old"), VERSION_1 / "model"
    memory = jaxmem.Memory.open(folder, model, settings=["answering.max_tokens=8"])
    shown = memory.show()
    assert [(Path(s["source"]).name, s["messages"]) for s in shown["sources"]] == [
        ("notes.md", 0),
        ("chat.jsonl", 3),
        ("pairs.csv", 0),
        ("chat", 1),
    ]
    assert pairs_of(memory)[-3:] == list(PAIRS.items()) and shown["pending"] == 1
    old = json.loads((VERSION_1 / "memory/memory.json").read_text())
    with memory.opened.reading() as db:
        entries = json.loads(msgspec.json.encode([row.entry for row in db.rows()]))
        header = msgspec.to_builtins(db.header())
    assert entries == [entry for part in old["parts"] for entry in part["entries"]] + old["pending"]
    assert all(header[key] == old[key] for key in ("model", "seed", "settings", "prefix", "usage"))
    assert json.loads((folder / "memory.json").read_text()) == {"format": 2}
    assert "swam" in memory.about("swam")[0].text
    logits = logits_of(memory, jaxmem.load_model(model), jaxmem.load_tokenizer(model))
    assert np.abs(logits[0, :, :16] - np.load(VERSION_1 / "logits.npy")).max() < 1e-3
    assert answers(memory, PAIRS) == list(PAIRS.values())
    stored = [
        sorted(path.name for path in f.glob("weights/*")) for f in (folder, VERSION_1 / "memory")
    ]
    assert stored[0] == stored[1]  # so its weights were read, and not written again
    memory.forget("m1")
    assert memory.flush() > 0 and answers(memory, PAIRS) == list(PAIRS.values())


def test_a_memory_of_format_1_that_was_written_under_a_date_is_written_again(tmp_path):
    folder, model = shutil.copytree(VERSION_1 / "memory", tmp_path / "old"), VERSION_1 / "model"
    old = json.loads((folder / "memory.json").read_text())
    (folder / "memory.json").write_text(json.dumps(old | {"prefix": "3 May 2025"}))
    memory = jaxmem.Memory.open(folder, model, settings=["answering.max_tokens=8"])
    assert memory.opened.header.prefix == old["prefix"] and not list(folder.glob("weights/*"))
    assert answers(memory, PAIRS) == list(PAIRS.values())
    jaxmem.Memory.open(folder, model)
    assert len(list(folder.glob("weights/*"))) == 1


def test_a_memory_of_format_1_moves_to_the_gated_rule_without_extracting(tmp_path):
    folder, model = shutil.copytree(VERSION_1 / "memory", tmp_path / "old"), VERSION_1 / "model"
    stages = set()
    memory = jaxmem.Memory.open(folder, model, report=lambda stage, *_: stages.add(stage))
    before = memory.show()
    memory.rewrite(settings=tiny.of_rule("gated"))
    assert "writing" in stages and not any("extract" in stage for stage in stages)
    moved = jaxmem.Memory.open(folder, model, settings=["answering.max_tokens=8"])
    after = moved.show()
    assert {key for key in after if after[key] != before[key]} == {"rule", "slots"}
    assert after["rule"] == "gated" and answers(moved, PAIRS) == list(PAIRS.values())
    assert len(files_in(folder)) == 2
