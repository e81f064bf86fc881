import json

import pytest

import jaxmem
from jaxmem import Turn
from jaxmem.data.episodes import Question
from jaxmem.data.squad import Squad, read_squad


def test_the_official_layout_gives_ids_aliases_and_titles(tmp_path):
    qas = [
        {
            "id": "x",
            "question": "When?",
            "answers": [{"text": t} for t in ("1901", "1901", "in 1901")],
        },
        {"id": "y", "question": "Why?", "answers": [], "is_impossible": True},
    ]
    article = {"title": "Red_Mill", "paragraphs": [{"context": "It burned in 1901.", "qas": qas}]}
    (tmp_path / "dev.json").write_text(json.dumps({"data": [article]}), "utf-16")
    [episode] = read_squad(tmp_path / "dev.json", Squad(), 0)
    assert episode.turns == (Turn("It burned in 1901.", "Red Mill"),)
    assert episode.questions == (
        Question("x", "When?", "1901", aliases=("in 1901",), evidence=episode.turns),
    )


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"title": "T", "context": "c"}, "record 1: 'questions' is missing"),
        ({"title": "T", "context": " ", "questions": []}, "the context is empty"),
        ({"title": "T", "context": "c", "questions": [{"question": "q"}]}, r"questions\[0\]: 'ans"),
        ({"title": "T", "context": "c", "questions": []}, "no question with an answer"),
    ],
)
def test_a_broken_record_is_named(tmp_path, record, cause):
    (tmp_path / "dev.json").write_text(json.dumps([record]))
    with pytest.raises(jaxmem.InputError, match=cause):
        read_squad(tmp_path / "dev.json", Squad(), 0)


def test_the_real_file_is_dealt_whole_and_split_by_article(public_data):
    def read(split):
        return read_squad(public_data / "squad/squad_dev_half.json", Squad(split=split), 0)

    def titles(turns):
        return {turn.speaker for turn in turns}

    everything, tune, report = read("all"), read("tune"), read("report")
    assert sum(len(e.questions) for e in everything) == 5665
    assert sum(len(e.turns) for e in tune + report) == 1065
    assert not titles(t for e in tune for t in e.turns) & titles(t for e in report for t in e.turns)
    for episode in everything + tune + report:
        assert len(episode.unrelated) == len(episode.turns) <= 40
        assert not titles(episode.turns) & titles(episode.unrelated)
