import json

import pytest

import jaxmem
from tests.memory.oracles import FACTS


@pytest.fixture
def sft(checkpoint, tmp_path):
    """A configuration file that fine-tunes the tiny model on six pairs."""
    lines = [json.dumps({"question": q, "answer": a}) for q, a in FACTS]
    (tmp_path / "pairs.jsonl").write_text("\n".join(lines))
    path = tmp_path / "sft.toml"
    path.write_text(
        f"objective = 'sft'\nmodel = '{checkpoint}'\nsteps = 60\nbatch = 4\nsave_every = 7\n"
        "learn.model = 0.02\n[data]\ntrain = 'pairs.jsonl'\nheld_out = 'pairs.jsonl'\n"
    )
    return path


@pytest.fixture
def configured(sft):
    return lambda *changes: jaxmem.override(jaxmem.Training(), changes, sft)
