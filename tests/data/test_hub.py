import json
import os
import shutil
import subprocess
import sys

import pytest

import jaxmem
from jaxmem.data.hub import checkpoint_folder
from tests.helpers import REFERENCES


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """The local copy of a model that the hub now refuses."""

    def download(*_, local_files_only=False, **__):
        if not local_files_only:
            raise OSError("404 for the newest revision")
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    (tmp_path / "config.json").write_text("{}")
    return tmp_path


def test_a_downloaded_model_outlasts_a_failing_hub(cached, caplog):
    (cached / "model.safetensors").touch()
    assert checkpoint_folder("some/model", weights=True) == cached
    assert "could not be updated" in caplog.text


def test_a_copy_without_weights_does_not_hide_the_hubs_error(cached):
    assert checkpoint_folder("some/model", weights=False) == cached
    with pytest.raises(jaxmem.InputError, match="404 for the newest"):
        checkpoint_folder("some/model", weights=True)


def test_a_gated_model_says_how_to_log_in(serve, tmp_path):
    hub = serve(lambda request: (401, {"X-Error-Code": "GatedRepo"}, b""))
    program = "import jaxmem; jaxmem.load_tokenizer('some/model')"
    env = os.environ | {"HF_ENDPOINT": hub, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
    done = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True)
    assert "some/model is gated" in done.stderr and "hf auth login" in done.stderr


@pytest.mark.parametrize("command", ["memory", "evaluate", "train"])
def test_a_rule_that_the_model_cannot_take_is_refused_without_its_weights(
    command, checkpoint, tmp_path
):
    model, rule = shutil.copytree(checkpoint, tmp_path / "model"), ["rule=graft"]
    (model / "model.safetensors").unlink()
    experts = json.loads((REFERENCES / "qwen3_next/config.json").read_text())
    (model / "config.json").write_text(json.dumps(experts | {"mlp_only_layers": []}))
    with pytest.raises(jaxmem.InputError, match="mixture of experts"):
        if command == "memory":
            jaxmem.Memory.open(tmp_path / "out", model, settings=rule)
        elif command == "evaluate":
            jaxmem.evaluate("recall", tmp_path / "out", model=model, settings=rule)
        else:
            changes = [*rule, f"model={model}", "learn.threshold=0.1", "data.episodes=8"]
            jaxmem.train(jaxmem.override(jaxmem.Training(), changes), tmp_path / "out")
