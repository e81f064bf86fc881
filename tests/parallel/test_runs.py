"""`eval` and `train` on a mesh, and as two processes over loopback, against one device."""

import json
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from jaxmem.cli.main import main
from tests import samples, tiny
from tests.helpers import assert_close

pytestmark = pytest.mark.mesh
ROOT = Path(__file__).parents[2]
PLACES = ("Lima", "Quito", "Oslo", "a town far to the north of Bergen", "Bern")
TIMEOUT = 30


def letters(reply, question):
    return sum(map(ord, reply)) % 7


def sets(*changes):
    return [word for change in changes for word in ("--set", change)]


def lines(path):
    return list(map(json.loads, path.read_text().splitlines()))


@pytest.fixture
def launch(tmp_path):
    """Runs a command as two processes with two devices each. Each has a cache of its own."""
    started = []

    def start(command, *changes, second=()):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            address = f"127.0.0.1:{free.getsockname()[1]}"
        mesh = sets(f"mesh.coordinator={address}", "mesh.processes=2", "mesh.data=0", *changes)
        for number in range(2):
            own = {"JAX_NUM_CPU_DEVICES": "2", "JAXMEM_CACHE": str(tmp_path / f"cache{number}")}
            mine = sets(f"mesh.process={number}", f"mesh.timeout={TIMEOUT}", *second * number)
            with (tmp_path / f"{number}.log").open("w") as log:
                program = [sys.executable, "-m", "jaxmem", *command, *mesh, *mine]
                process = subprocess.Popen(program, env=os.environ | own, cwd=ROOT, stderr=log)
            started.append(process)
        return started[-2:]

    yield start
    for process in started:
        process.kill()


def finish(processes, folder):
    codes = [process.wait(900) for process in processes]
    assert codes == [0, 0], [(folder / f"{n}.log").read_text()[-3000:] for n in range(2)]


@pytest.fixture
def episodes(tmp_path):
    records = [samples.own(place, place) for place in PLACES]
    return samples.write_lines(tmp_path / "episodes.jsonl", records)


def assert_same_training(*runs):
    for name in ("metrics.jsonl", "held_out.jsonl"):
        for got, wanted in zip(*(lines(run / name) for run in runs), strict=True):
            for key in (key for key in wanted if key != "seconds" and wanted[key] is not None):
                assert got[key] == pytest.approx(wanted[key], rel=1e-2, abs=1e-5), key
    assert lines(runs[0] / "samples.jsonl") == lines(runs[1] / "samples.jsonl")
    assert_close(*(load_file(run / "model/model.safetensors") for run in runs))


def test_an_evaluation_in_two_processes(checkpoint, episodes, tmp_path, launch):
    def command(out):
        files = ["--data", str(episodes), "--model", str(checkpoint), "--out", str(tmp_path / out)]
        changes = sets(*tiny.SETTINGS, "prompts.extract.reply=Done")
        return ["eval", "episodes", "--agents", "none", "weights", "hybrid", *files, *changes]

    both = launch(command("two"))
    main(command("one"))
    finish(both, tmp_path)
    assert lines(tmp_path / "two/predictions.jsonl") == lines(tmp_path / "one/predictions.jsonl")
    assert json.loads((tmp_path / "two/results.json").read_text())["agents"]["weights"]["pairs"]
    assert not (tmp_path / "two/unfinished").exists()


def test_a_host_environment_and_ridge_on_a_mesh(checkpoint, tmp_path):
    data = samples.write_lines(tmp_path / "search.jsonl", list(map(samples.hotpot, range(6))))
    changes = sets(*tiny.SETTINGS, "search.objectives=2", "search.turns=2", "rule=ridge")
    command = ["eval", "search", "--data", str(data), "--model", str(checkpoint), *changes]
    for out, mesh in (("mesh", ("mesh.data=2", "mesh.model=2")), ("one", ())):
        main([*command, "--agents", "weights", "--out", str(tmp_path / out), *sets(*mesh)])
    on_mesh, on_one = (lines(tmp_path / out / "predictions.jsonl") for out in ("mesh", "one"))
    assert on_mesh == on_one and all(row["actions"] for row in on_one)


def test_a_killed_run_resumes_on_other_devices_and_ends_as_on_one(
    checkpoint, episodes, tmp_path, launch
):
    held_out = [samples.own(place, place) for place in ("Rome", "Cork", "Accra")]
    (config := tmp_path / "grpo.toml").write_text('objective = "grpo"')
    changes = sets(
        *(*tiny.SETTINGS, "rule=sgd", "prompts.extract.reply=Done", f"model={checkpoint}"),
        *("steps=8", "batch=1", "grpo.group=3", "save_every=1", "learn.model=1e-4"),
        *(f"grpo.reward={__name__}:letters", "grpo.remat=false", "grpo.refresh_every=2"),
        "grpo.tokens=['answer']",
        f"data.train={episodes}",
        f"data.held_out={samples.write_lines(tmp_path / 'held_out.jsonl', held_out)}",
    )

    def command(out):
        elsewhere = sets(f"checkpoints={tmp_path / out}-checkpoints")
        return ["train", str(config), "--out", str(tmp_path / out), *changes, *elsewhere]

    leader, other = launch(command("two"), "mesh.model=2")
    while not (tmp_path / "two-checkpoints/3").exists():
        assert leader.poll() is None, (tmp_path / "0.log").read_text()[-3000:]
        time.sleep(0.02)
    other.kill()
    assert leader.wait(10 * TIMEOUT) != 0
    assert re.search("Another process was lost|another task died", (tmp_path / "0.log").read_text())
    assert len(lines(tmp_path / "two/metrics.jsonl")) < 8

    for out in ("two", "one"):
        main(command(out))
    assert_same_training(tmp_path / "two", tmp_path / "one")


def test_two_processes_share_a_group_and_the_first_ones_data(
    checkpoint, episodes, tmp_path, launch
):
    (config := tmp_path / "grpo.toml").write_text('objective = "grpo"')
    changes = sets(
        *(*tiny.SETTINGS, f"model={checkpoint}", f"data.train={episodes}", "steps=2", "batch=1"),
        *("grpo.agent=none", "grpo.group=3", "grpo.remat=false", "learn.model=1e-4"),
        *(f"grpo.reward={__name__}:letters", "credit.methods=['cot_flow', 'shear']"),
        "credit.shear.right=3",
    )
    command = ["train", str(config), *changes, "--out"]
    both = launch([*command, str(tmp_path / "two")], second=[f"data.train={tmp_path / 'absent'}"])
    main([*command, str(tmp_path / "one")])
    finish(both, tmp_path)
    assert not list(tmp_path.rglob("*.examples"))
    assert_same_training(tmp_path / "two", tmp_path / "one")


def test_fine_tuning_in_two_processes_with_texts_of_other_lengths(tmp_path, launch):
    pairs = [{"question": "Where? " * (1 + 40 * (p == "Oslo")), "answer": p} for p in PLACES]
    data = samples.write_lines(tmp_path / "pairs.jsonl", pairs)
    (config := tmp_path / "sft.toml").write_text('objective = "sft"')
    changes = ["model=toy", f"data.train={data}", f"data.held_out={data}", "steps=2"]
    changes += ["batch=5", "learn.adapter=1e-3", "adapter.top_layers=1", "adapter.rank=2"]
    command = ["train", str(config), *sets(*changes), "--out"]
    both = launch([*command, str(tmp_path / "two")], "mesh.model=2")
    main([*command, str(tmp_path / "one")])
    finish(both, tmp_path)
    assert_same_training(tmp_path / "two", tmp_path / "one")
