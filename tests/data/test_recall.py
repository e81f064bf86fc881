from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxmem.data import recall
from jaxmem.data.bundled import recall_material
from jaxmem.data.recall import Recall, recall_episode

SPLITS = ["train", "tune", "report"]


def asked(episode, category):
    return [question for question in episode.questions if question.category == category]


@given(st.integers(0, 10**6), st.sampled_from([16, 32, 256, 1024]), st.sampled_from(SPLITS))
def test_every_label_follows_from_the_stream(seed, facts, split):
    episode = recall_episode(Recall(facts, split), seed, 0)
    history = {}
    for turn in episode.turns:
        assert turn.pair[1] in turn.text
        history.setdefault(turn.pair[0], []).append(turn.pair[1])
    written, corrected = asked(episode, recall.AS_WRITTEN), asked(episode, recall.CORRECTED)
    assert len(episode.turns) == len(episode.unrelated) == facts
    assert len(written) + len(corrected) == len(history) and len(corrected) == facts // 8 - 2
    assert all(history[q.text] == [q.answer] for q in written)
    assert all(history[q.text][0] != history[q.text][1] == q.answer for q in corrected)
    for q in written:
        write = int(q.groups[0].split()[-1])
        assert (q.text, q.answer) in [t.pair for t in episode.turns[16 * write - 16 : 16 * write]]
    reworded, never = asked(episode, recall.REWORDED), asked(episode, recall.NEVER_TAUGHT)
    assert [q.answer for q in reworded] == [q.answer for q in written]
    assert not history.keys() & {q.text for q in reworded + never}
    assert not {turn.pair[0] for turn in episode.unrelated} & {q.text for q in episode.questions}
    assert len(asked(episode, recall.GENERAL)) >= 100
    assert len({q.id for q in episode.questions}) == len(episode.questions)


def test_the_seed_decides_the_episode():
    first, again, other = (recall_episode(Recall(), seed, 0) for seed in (0, 0, 1))
    assert first == again and first.turns != other.turns != recall_episode(Recall(), 1, 1).turns


def test_the_splits_share_no_person_and_training_sees_nothing_held_out():
    material = recall_material()
    assert max(Counter(" ".join(material["people"].values()).split()).values()) == 1
    wordings = [question for r in material["relations"] for question in r["questions"]]
    assert len(set(wordings)) == len(wordings) == 160

    def wordings_in(split):
        people = sorted(material["people"][split].split(), key=len, reverse=True)
        texts = {
            q.text for n in range(60) for q in recall_episode(Recall(64, split), 0, n).questions
        }
        return {w for w in wordings if any(w.format(person=name) in texts for name in people)}

    seen = [r["questions"] for r in material["relations"] if "held_out" not in r]
    assert wordings_in("train") == {question for questions in seen for question in questions[:3]}
    assert wordings_in("tune") & wordings_in("report") == wordings_in("train")


@pytest.mark.parametrize("facts", [0, 20, 12_016])
def test_a_count_that_is_not_whole_writes_is_refused(facts):
    with pytest.raises(ValueError, match="multiple of 16"):
        Recall(facts)
