from collections import Counter

import pytest

from jaxmem.data.episodes import Question
from jaxmem.data.personal import UNANSWERABLE, Personal, is_right
from jaxmem.envs.spans import cut_spans
from jaxmem.envs.stream import StreamShape
from jaxmem.evaluation.personal import personal_episodes
from jaxmem.rollout.reader import DECLINED

RUBRICS = ("It says: 14 March | March 14", "It says: Lima", "It does not say: 9 March")


@pytest.mark.parametrize(
    ("reply", "right"),
    [
        ("March 14, in LIMA.", True),
        ("14 March", False),
        ("114 March in Lima", False),
        ("9 March or 14 March, Lima", False),
        (DECLINED, False),
    ],
)
def test_a_reply_needs_every_item_and_no_outdated_one(reply, right):
    assert is_right(reply, Question("", "?", "", 4, rubrics=RUBRICS)) == right
    assert is_right(reply, Question("", "?", "", UNANSWERABLE)) == (reply == DECLINED)


def test_five_people_have_thirty_questions_whose_own_answers_are_right():
    episodes = personal_episodes(Personal())
    assert [len(episode.questions) for episode in episodes] == [30] * 5
    assert not {e.id for e in episodes} & {e.id for e in personal_episodes(Personal("tune"))}
    questions = [question for episode in episodes for question in episode.questions]
    assert Counter(q.category for q in questions) == {1: 80, 2: 10, 3: 10, 4: 25, 5: 25}
    assert all(is_right(q.answer or DECLINED, q) and not is_right("", q) for q in questions)
    assert all(episode.unrelated and episode.unrelated != episode.turns for episode in episodes)


def test_a_question_in_a_chat_can_be_found_but_is_not_read_for_pairs(tokenizer):
    turns = [turn for episode in personal_episodes(Personal("tune")) for turn in episode.turns]
    [turn] = (turn for turn in turns if "tendonitis" in turn.text)
    read = "".join(
        tokenizer.decode(x.ids) for x in cut_spans([turn], tokenizer, StreamShape(99, 99))
    )
    assert "accountant" in read and "tendonitis" not in read
