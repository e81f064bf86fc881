import pytest

import jaxmem
from jaxmem.data.hub import checkpoint_folder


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
