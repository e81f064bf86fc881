"""Kills writers at random moments, and checks the memory after each kill.

    python -m tests.store.kills CHECKPOINT FOLDER KILLS

The writers are forks that run the real `Memory`. A fork cannot use JAX's threads, so arithmetic
stands in for the two calls of the model: extracting pairs, and computing their slots.
"""

import itertools
import json
import os
import random
import shutil
import signal
import sys
import time
from functools import partial
from pathlib import Path

import jaxmem
from jaxmem.store import search
from jaxmem.store.database import encoded, topic_hash
from jaxmem.store.extracting import EntryExtractor
from jaxmem.store.folder import MemoryFolder
from jaxmem.store.slots import held_pairs
from jaxmem.store.tables import PADDING, with_checksum
from jaxmem.store.writing import Writer

VERSION_1 = Path(__file__).parents[1] / "references/memory-v1"
MIGRATE_EVERY = 10


def extracted(self, spans):
    words = (self.base.tokenizer.decode(span).split()[-1] for span in spans)
    return [[(f"What is {word}?", word)] for word in words]


def write_slots(self, header, pairs):
    for pair, source in pairs.items():
        with self.opened.folder.writing() as db:
            row = db.execute("INSERT INTO slots VALUES (NULL, ?, ?)", (topic_hash(pair[0]), source))
            values = row.lastrowid, encoded(pair), *[with_checksum(pair[1].encode() * 900)] * 2
            db.execute(f"INSERT INTO tensors VALUES (?, {PADDING}, ?, ?, ?)", values)


def work(memory, file, held, rng, tell):
    """`held` has the words that the chat and the file must hold. Each step tells what is to be."""
    while True:
        word, kind = f"w{rng.getrandbits(48):012x}q", rng.random()
        forgets = bool(held["chat"]) and (kind < 0.2 or len(held["chat"]) > 20)
        if forgets:
            held["chat"].remove(word := rng.choice(held["chat"]))
        elif kind < 0.6:
            held["chat"].append(word)
        elif kind < 0.8:
            held["file"] = [*held["file"][-4:], word]
            file.write_text("\n\n".join(held["file"]))
        tell(held)
        if forgets:
            memory.forget(word)
        elif kind < 0.6:
            memory.observe({"role": "user", "content": word, "id": word})
        elif kind < 0.8:
            memory.learn(file)
        else:
            memory.flush()
        tell("done")


def killed(seconds, task):
    """What the task told before it was killed."""
    read, write = os.pipe()
    if not (child := os.fork()):
        try:
            task(lambda value: os.write(write, f"{json.dumps(value)}\n".encode()))
            time.sleep(60)
        except BaseException:
            sys.excepthook(*sys.exc_info())
        os._exit(1)
    os.close(write)
    time.sleep(seconds)
    os.kill(child, signal.SIGKILL)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL, "A writer failed by itself."
    with os.fdopen(read) as pipe:
        return list(map(json.loads, pipe))


def checked_words(memory):
    """What it holds, if the log, the index and the slots agree."""
    shown = memory.show()
    held = {
        key: [x["content"] for x in shown[kind]]
        for key, kind in [("chat", "messages"), ("file", "passages")]
    }
    with memory.opened.reading() as db:
        assert db.value("PRAGMA integrity_check") == "ok"
        db.check()
        topics = [x for [x] in db.execute("SELECT topic FROM slots WHERE unfinished IS NULL")]
        assert sorted(held_pairs(db, topics).values()) == sorted(
            (x["question"], x["answer"]) for x in shown["pairs"]
        )
        assert all(
            len(search.with_all_words(db, word)) == 1 for word in itertools.chain(*held.values())
        )
    return held


def migration_is_whole(folder, seconds):
    def shown():
        with (place := MemoryFolder(folder)).reading() as db:
            return place, db.rows()

    def fresh():
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(VERSION_1 / "memory", folder)

    fresh()
    expected = shown()
    fresh()
    killed(seconds, lambda tell: shown())
    return shown() == expected


def main(checkpoint, folder, kills):
    EntryExtractor._extracted, Writer._write_slots, search._BLOCK = extracted, write_slots, 16
    memory, rng = jaxmem.Memory.open(folder / "memory", checkpoint), random.Random(0)
    memory.forget(*memory.observe("This loads all that the writers need.")), memory.flush()
    held, acknowledged, in_commits = checked_words(memory), 0, 0
    for number in range(kills):
        if number % MIGRATE_EVERY == 0:
            assert migration_is_whole(folder / "old", rng.uniform(0, 0.04))
        writer = partial(work, memory, folder / "notes.md", held, random.Random(number))
        told = killed(rng.uniform(0, 0.2), writer)
        in_commits += (folder / "memory/memory.db-journal").exists()
        states = [held, *(x for x in told if x != "done")]
        allowed = states[-1:] if told[-1:] == ["done"] else states[-2:]
        held = checked_words(memory)
        assert held in allowed, (number, held, allowed)
        acknowledged += told.count("done")
        forgotten = {w for x in states for w in x["chat"]} - {w for x in allowed for w in x["chat"]}
        stored = b"".join(x.read_bytes() for x in (folder / "memory").rglob("*") if x.is_file())
        assert not any(word.encode() in stored for word in forgotten)
    print(f"{kills} kills, {acknowledged} acknowledged changes, {in_commits} kills with a journal")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
