import json

import pytest

import jaxmem
from jaxmem.data.episodes import Question
from jaxmem.data.gsm8k import read_gsm8k, solved
from jaxmem.training.splits import load_examples
from tests.samples import write_lines


@pytest.mark.parametrize(
    ("reply", "answer", "right"),
    [
        ("3 + 4 = 7.\nThe answer is $1,200.00, for 2 days.", "1200", 1),
        ("It falls by 5 #### -3", "-3", 1),
        ("She has 10-3", "3", 1),
        ("It holds 1,2", "2", 1),
        ("Half of 36 is 18.", "18", 1),
        ("The answer is 18.5", "18", 0),
        ("The answer is .5", "5", 0),
        ("The answer is -$3", "3", 0),
        ("The answer isn't 5, it is 18", "18", 1),
        ("\\boxed{18} dollars for 9 eggs", "18", 1),
        ("No idea.", "0", 0),
    ],
)
def test_the_final_number_is_compared(reply, answer, right):
    assert solved(reply, Question("0", "How many?", answer)) == right


def test_the_public_solutions_solve_their_own_problems(public_data):
    path = public_data / "gsm8k/test.jsonl"
    solutions = [json.loads(line)["answer"] for line in path.read_text().split("\n") if line]
    questions = [episode.questions[0] for episode in read_gsm8k(path)]
    assert sum(map(solved, solutions, questions)) == 1319


def test_problems_with_nothing_to_read_are_held_out_by_their_words(tmp_path):
    problems = [
        {"question": f"What is {n} less 2,000?", "answer": f"So\n#### {n - 2000:,}"}
        for n in range(3)
    ]
    files = (
        write_lines(tmp_path / "a.jsonl", problems),
        write_lines(tmp_path / "b.jsonl", problems[2:]),
    )
    changes = [
        "objective=grpo",
        "data.benchmark=gsm8k",
        f"data.train={files[0]}",
        f"data.held_out={files[1]}",
    ]
    train = load_examples(jaxmem.override(jaxmem.Training(), changes))["train"]
    assert [episode.questions[0].answer for episode in train] == ["-2000", "-1999"]


def test_an_answer_without_a_number_is_named(tmp_path):
    with pytest.raises(jaxmem.InputError, match="line 1: the answer must end with ####"):
        read_gsm8k(write_lines(tmp_path / "a.jsonl", [{"question": "Why?", "answer": "#### so"}]))
