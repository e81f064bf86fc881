"""What one of two processes reads of the stored examples."""

import jax
import pytest
from etils import epath

import jaxmem
from jaxmem.data.episodes import Episode, Question, Turn
from jaxmem.training import shares
from jaxmem.training.objective import supervised

TURN = Turn("Zoë lives in Oslo.", "Zoë", pair=("Where?", "Oslo"))
EPISODES = [
    Episode(str(n), (TURN,) * n, (Question(str(n), "Where?", "Oslo", evidence=(TURN,)),))
    for n in range(6)
]


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr("jaxmem.models.processes._exchange", lambda text: [text])
    config = jaxmem.Training(objective="grpo")
    with shares.shared(config, {"train": EPISODES}, epath.Path(tmp_path)) as splits:
        yield splits["train"]
    assert not list(tmp_path.iterdir())


def test_stored_episodes_come_back_whole(stored):
    assert list(stored) == EPISODES


def test_a_step_reads_only_this_processs_examples(stored, monkeypatch):
    read, decode = [], shares.msgspec.msgpack.decode
    monkeypatch.setattr(
        shares.msgspec.msgpack, "decode", lambda x, type: read.append(x) or decode(x, type=type)
    )
    draw = supervised(None, list, None, None).draw
    drawn = draw({}, shares.Selection(stored, [5, 2, 0, 3]), None)
    assert drawn.batch == [EPISODES[5], EPISODES[2]]
    assert len(read) == 2
