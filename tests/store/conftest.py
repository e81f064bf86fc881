import logging
from types import SimpleNamespace

import numpy as np
import pytest

import jaxmem
from tests import tiny
from tests.helpers import assert_close, slots_of
from tests.store import samples


@pytest.fixture
def new_memory(checkpoint, tmp_path):
    def start(name="memory", *settings, rule="gated", **options):
        settings = [*tiny.memory_settings(rule), *settings]
        return jaxmem.Memory.open(tmp_path / name, checkpoint, settings=settings, **options)

    return start


@pytest.fixture
def files(tmp_path):
    (tmp_path / "notes.md").write_text(samples.NOTES)
    return SimpleNamespace(
        notes=tmp_path / "notes.md",
        pairs=samples.write_pairs(tmp_path / "pairs.csv", samples.PAIRS),
        other=samples.write_pairs(tmp_path / "other.csv", samples.OTHER_PAIRS),
        chat=samples.write_chat(tmp_path / "chat.jsonl", samples.CHAT),
    )


@pytest.fixture
def assert_same(model, tokenizer):
    def check(one, other):
        assert samples.pairs_of(one) == samples.pairs_of(other)
        mine, theirs = (samples.logits_of(memory, model, tokenizer) for memory in (one, other))
        assert np.abs(mine - theirs).max() < 1e-4
        if one.show()["rule"] == "gated" and samples.pairs_of(one):
            assert_close(*(slots_of(samples.delta_of(memory)) for memory in (one, other)))

    return check


@pytest.fixture
def warnings(caplog, monkeypatch):
    """The command line, if a test has run it, keeps jaxmem's log to itself."""
    monkeypatch.setattr(logging.getLogger("jaxmem"), "propagate", True)
    return caplog
