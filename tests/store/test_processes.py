"""Real processes, real signals and a real failure to write."""

import json
import os
import re
import resource
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import jaxmem
from jaxmem.cli.main import main
from tests import tiny
from tests.store.samples import PAIRS, files_in, pairs_of, write_chat

MAIN = "from jaxmem.cli.main import main; main()"
# Stops at each step that changes the folder, until the test sends a line.
STEPPING = """
import sys
def step(event, arguments):
    if event in ("os.rename", "os.remove", "os.rmdir") and {folder!r} in str(arguments[0]):
        print("step", event, arguments[0], flush=True)
        sys.stdin.readline()
sys.addaudithook(step)
"""


def start(*arguments, before=""):
    return subprocess.Popen(
        [sys.executable, "-c", f"{before}\n{MAIN}", *map(str, arguments)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def stepping(folder, *arguments):
    # A shell that starts its jobs in the background has them ignore Ctrl-C.
    listen = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    before = listen + STEPPING.format(folder=str(folder) + os.sep)
    return start(*arguments, "--memory", folder, before=before)


def steps(process):
    for line in process.stdout:
        if line.startswith("step"):
            yield line
            print(file=process.stdin, flush=True)


def snapshot(folder, copy):
    for path, data in files_in(folder).items():
        (target := copy / path.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(data)


@pytest.fixture
def long_chat(tmp_path):
    """Three batches of extraction."""
    turns = [{"role": "user", "content": f"Box {n} holds {n * 37} nails."} for n in range(70)]
    return write_chat(tmp_path / "long.jsonl", turns)


@pytest.mark.slow
def test_a_second_process_adds_what_one_call_would_and_is_whole_at_every_step(
    new_memory, files, tmp_path, assert_same
):
    old, new, memory = new_memory("old"), new_memory("new"), new_memory()
    old.learn(files.notes), memory.learn(files.notes)
    new.learn(files.notes, files.chat, files.pairs)

    seen = []
    with stepping(tmp_path / "memory", "learn", files.chat, files.pairs) as process:
        for number, _ in enumerate(steps(process)):  # each is what a kill there would leave
            snapshot(tmp_path / "memory", tmp_path / f"at{number}")
            left = new_memory(f"at{number}")
            seen.append(len(left.show()["sources"]))
            assert_same(left, new if seen[-1] > 1 else old)
        assert process.wait() == 0, process.stderr.read()
    assert seen == sorted(seen) and set(seen) == {1, 3}
    assert_same(new_memory(), new)


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT], ids=["kill", "ctrl-c"])
def test_an_interrupted_learn_keeps_the_old_memory_and_resumes(
    how, new_memory, files, long_chat, tmp_path, assert_same, monkeypatch
):
    memory, whole, folder = new_memory(), new_memory("whole"), tmp_path / "memory"
    memory.learn(files.pairs)
    with stepping(folder, "learn", long_chat) as process:
        renames = (step for step in steps(process) if "os.rename" in step)
        next(renames), next(renames), next(renames)  # two batches are saved
        monkeypatch.setattr("jaxmem.store.folder.WAIT_SECONDS", 0)
        with pytest.raises(jaxmem.InputError, match="Another process is working"):
            memory.flush()
        assert pairs_of(memory) == list(PAIRS.items())  # a reader does not wait
        process.send_signal(how)
        _, errors = process.communicate()
    assert process.returncode == (130 if how == signal.SIGINT else -9) and "Traceback" not in errors
    assert pairs_of(new_memory()) == list(PAIRS.items())

    # A batch that was extracted again would not have this pair.
    saved = sorted((folder / "unfinished").rglob("*.json"))
    assert len(saved) == 2
    if how == signal.SIGINT:
        saved[0].write_text(json.dumps([[["Was it kept?", "yes"]]] * 32))
        memory.learn(long_chat)
        assert ("Was it kept?", "yes") in pairs_of(memory)
    else:
        memory.learn(long_chat), whole.learn(files.pairs, long_chat)
        assert_same(memory, whole)
    assert len(files_in(folder)) == 2


def test_a_write_that_the_system_refuses_keeps_the_old_memory(
    new_memory, files, tmp_path, assert_same
):
    memory, old = new_memory(), new_memory("old")
    memory.learn(files.pairs), old.learn(files.pairs)
    before, limits = files_in(tmp_path / "memory"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max(map(len, before.values())), limits[1]))
    try:
        with pytest.raises(jaxmem.InputError, match=r"Cannot use .*memory\.db"):
            memory.learn(files.other)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_same(memory, old), assert_same(new_memory(), old)
    assert files_in(tmp_path / "memory") == before


def test_a_message_that_is_observed_during_a_learn_is_kept(new_memory, files):
    stages, other = [], new_memory()

    def report(stage, done, total):
        stages.append(stage)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(other.observe, f"This is message {len(stages)}.").result(timeout=20)

    new_memory(report=report).learn(files.chat, files.pairs)
    assert "writing" in stages and "chat.jsonl: extracting" in stages
    assert other.show()["pending"] == len(stages) and pairs_of(other)[-3:] == list(PAIRS.items())


def test_writers_that_are_killed_lose_nothing_that_they_acknowledged(checkpoint, tmp_path):
    command = [sys.executable, "-m", "tests.store.kills", checkpoint, tmp_path, "40"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert re.match(r"40 kills, [1-9]\d+ acknowledged", done.stdout)


def test_the_five_commands(new_memory, files, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    new_memory()

    def run(command):
        quick = ["--set", "answering.max_tokens=8"] * command.startswith("ask")
        main([*command.split(), "--memory", "memory", *quick])
        return capsys.readouterr().out

    assert "pairs.csv: new, 3 pairs" in run("learn pairs.csv chat.jsonl")
    assert "from chat.jsonl#m3: Noor: My locker is number 7731." in run("ask locker")
    (tmp_path / "questions.txt").write_text("\n\n".join(PAIRS), "utf-16")
    lines = run("ask --questions questions.txt --agent weights --json").splitlines()
    assert list(map(json.loads, lines)) == [
        {"question": question, "answer": answer, "evidence": [], "known": True}
        for question, answer in PAIRS.items()
    ]
    assert "Forgot" in run("forget chat.jsonl")
    assert "a kayak" in run("show") and "Slots in use: 3." in run("show")
    assert [source["pairs"] for source in json.loads(run("show --json"))["sources"]] == [3]
    graft = "".join(f" --set {setting}" for setting in tiny.of_rule("graft"))
    assert "The memory recalls 3" in run(f"export --out adapter --max-rank 2{graft}")
