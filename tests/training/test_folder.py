import pytest

import jaxmem
from jaxmem.models.processes import as_one_run
from jaxmem.training.folder import checkpoints_folder, claim, require_reach


def stopped_after_a_step(out, checkpoints=""):
    with claim(out, jaxmem.Training(model="toy", checkpoints=str(checkpoints))) as run:
        (checkpoints_folder(out, str(checkpoints)) / "1").mkdir(exist_ok=True)
    return run


@pytest.mark.parametrize("first", [0, 1])
def test_naming_other_checkpoints_loses_none(tmp_path, first):
    places, out = ["", str(tmp_path / "elsewhere")], tmp_path / "run"
    run = stopped_after_a_step(out, places[first])
    with pytest.raises(jaxmem.InputError, match="Set checkpoints to that, or move them"):
        stopped_after_a_step(out, places[1 - first])
    checkpoints_folder(out, places[first]).rename(checkpoints_folder(out, places[1 - first]))
    assert stopped_after_a_step(out, places[1 - first]) == run


def test_another_runs_checkpoints_are_refused_every_time(tmp_path):
    stopped_after_a_step(tmp_path / "first", tmp_path / "shared")
    for _ in range(2):
        with pytest.raises(jaxmem.InputError, match="is for another run"):
            stopped_after_a_step(tmp_path / "second", tmp_path / "shared")


def test_a_folder_that_cannot_serve_is_named(tmp_path):
    with pytest.raises(jaxmem.InputError, match="Cannot keep checkpoints in"):
        stopped_after_a_step(tmp_path / "run", f"{__file__}/under")
    run = stopped_after_a_step(tmp_path / "run")
    with pytest.raises(jaxmem.InputError, match="do not share"):
        require_reach(checkpoints_folder(tmp_path / "on another host", ""), run)
    with pytest.raises(jaxmem.InputError, match="must be a local folder"), as_one_run("gs://b/r"):
        pass
