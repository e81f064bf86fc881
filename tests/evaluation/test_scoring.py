import json

import pytest

import jaxmem
from jaxmem.data.episodes import Question
from jaxmem.data.squad import Squad, read_squad
from jaxmem.evaluation.metrics import (
    contains,
    exact_match,
    locomo_f1,
    search_exact_match,
    search_f1,
    squad_exact_match,
    squad_f1,
    tmem_f1,
)
from jaxmem.evaluation.scoring import bootstrap_interval


@pytest.mark.parametrize(
    ("category", "gold", "prediction", "expected"),
    [
        (4, "The running shoes", "a run, and shoe!", 1),
        (4, "red red car", "red bus", 0.4),
        (4, "the", "the", 0),
        (3, "yes; she likes it", "Yes", 1),
        (1, "bees, red hens", "hens, bees", (1 + 2 / 3) / 2),
        (5, "", "That is Not Mentioned.", 1),
        (5, "", "a kayak", 0),
    ],
)
def test_worked_scores(category, gold, prediction, expected):
    assert locomo_f1(prediction, Question("", "", gold, category)) == pytest.approx(expected)


def test_exact_match_ignores_case_and_punctuation_only():
    assert exact_match("8 May, 2023.", Question("", "", "8 may 2023")) == 1
    assert exact_match("", Question("", "", "")) == 0
    assert exact_match("the cat", Question("", "", "cat")) == 0


@pytest.mark.parametrize(
    ("prediction", "expected"),
    [
        ("The Denver Broncos!", (1, 1, 1)),
        ("broncos", (1, 1, 1)),
        ("Denver", (2 / 3, 0, 0)),
        ("It was the Denver Broncos", (2 / 3, 0, 1)),
        ("Broncosaurus", (0, 0, 0)),
        ("", (0, 0, 0)),
    ],
)
def test_squad_scores_take_the_best_answer(prediction, expected):
    question = Question("", "", "Denver Broncos", aliases=("the Broncos",))
    scores = [metric(prediction, question) for metric in (squad_f1, squad_exact_match, contains)]
    assert scores == pytest.approx(expected)


def test_every_officially_scored_case_is_reproduced(public_data, tmp_path):
    cases = json.loads((public_data / "locomo/scorer_cases.json").read_text())
    assert len(cases) == 115
    path = tmp_path / "predictions.jsonl"
    for case in cases:
        name = f"{case['sample_id']}:{case['qa_index']}"
        path.write_text(json.dumps({"id": name, "prediction": case["prediction"]}))
        scores = jaxmem.score("locomo", path, data=public_data / "locomo/locomo6.json")["scores"]
        assert scores == {name: pytest.approx(case["f1"], abs=1e-9)}, case


LINES = [
    '{"id": "a:0", "prediction": 2019}',
    '{"id": "a:1", "prediction": "bées\u2028, hens"}',
    '{"id": "b:2", "prediction": "not mentioned"}',
]


@pytest.mark.parametrize(
    "data",
    [
        "\n".join(LINES).encode(),
        ("\r\n\r\n".join(LINES) + "\r\n").encode("utf-8-sig"),
        "\r".join(LINES).encode("utf-16"),
        "\n".join(LINES).replace("\u2028", "").encode("windows-1252"),
        ("[\n" + ",\n".join(LINES) + "\n]").encode(),
    ],
)
def test_predictions_score_the_same_however_they_were_saved(locomo, tmp_path, data):
    (tmp_path / "p").write_bytes(data)
    result = jaxmem.score("locomo", tmp_path / "p", data=locomo)
    assert result["scores"] == {"a:0": 1, "a:1": 0.5, "b:2": 1}
    assert (result["n"], result["f1"]) == (2, 75)  # the adversarial question is reported apart
    assert result["categories"]["5"].items() >= {("name", "adversarial"), ("n", 1), ("f1", 100)}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ("\x89PNG\0", "not a text file"),
        (LINES[0] + '\n\n{"id": "a:1", "pred', "line 3: invalid JSON"),
        (LINES[0] + "\n7", "line 2: expected a JSON object"),
        (LINES[0] + "\n" + LINES[0], "line 2: a second prediction for a:0"),
        ('{"id": "a:99", "prediction": ""}', "no question 'a:99'"),
        ('{"id": "a:0", "prediction": null}', '"prediction" is missing'),
        ('{"agent": "x"}\n{"agent": "y"}', "--agent"),
    ],
)
def test_bad_predictions_name_the_place_and_the_cause(locomo, tmp_path, text, cause):
    (tmp_path / "p").write_text(text)
    with pytest.raises(jaxmem.InputError, match=cause):
        jaxmem.score("locomo", tmp_path / "p", data=locomo)


@pytest.mark.parametrize(
    ("prediction", "expected"),
    [
        ("jean paul; The Red Red Sea!", (1, 0.5)),
        ("Jean;sea", ((2 / 3 + 1 / 2) / 2, 0)),
        ("the red sea; Jean-Paul", (0, 0)),
        ("Jean-Paul", (0, 0)),
        ("Jean-Paul; the Red Sea;", (0, 0)),
    ],
)
def test_search_scores_sets_of_words_by_position(prediction, expected):
    question = Question("", "", "Jean-Paul; the Red Sea")
    scores = [metric(prediction, question) for metric in (search_f1, search_exact_match)]
    assert scores == pytest.approx(expected)


def test_tmems_f1_keeps_articles_and_endings():
    assert tmem_f1("The running shoes.", Question("", "", "running shoe")) == pytest.approx(0.4)


def test_an_interval_is_the_normal_one_for_many_questions_and_absent_for_few():
    assert bootstrap_interval([0, 1] * 200) == pytest.approx([45.1, 54.9], abs=0.5)
    assert bootstrap_interval([1] * 9) is None


def test_a_shortened_passage_keeps_whole_sentences_and_their_own_questions(tmp_path):
    text = "J. Smith built the mill in 1820. It burned in 1901. The mill was sold."
    questions = [{"question": "?", "answer": a} for a in ("Smith", "1901", "mill")]
    path = tmp_path / "dev.json"
    path.write_text(json.dumps([{"title": "Mill", "context": text, "questions": questions}]))
    [episode] = read_squad(path, Squad(max_words=9), 0)
    assert episode.turns[0].text == "J. Smith built the mill in 1820."
    assert [(q.answer, q.evidence) for q in episode.questions] == [("Smith", episode.turns)]
    with pytest.raises(jaxmem.InputError, match="max_words leaves no question"):
        read_squad(path, Squad(max_words=6), 0)
    [episode] = read_squad(path, Squad(numbers_only=True), 0)
    assert [question.answer for question in episode.questions] == ["1901"]
    with pytest.raises(jaxmem.InputError, match="numbers_only leaves no question"):
        read_squad(path, Squad(max_words=9, numbers_only=True), 0)
