import json
import re

import pytest

import jaxmem
from jaxmem import Turn
from jaxmem.data.episodes import Question
from jaxmem.data.locomo import read_locomo


def test_turns_come_in_numeric_order_with_dates_and_captions_and_no_labels(locomo):
    first, _ = read_locomo(locomo)
    assert first.turns == (
        Turn("I moved to Lima in 2019.", "Ada", "8 May 2023"),
        Turn("Look at this! [shares a photo of a red kayak]", "Bo", "8 May 2023"),
        Turn("My sister keeps bees and hens.", "Ada", "8 May 2023"),
        Turn("I sold my <b>kayak</b> to a neighbour.", "Bo", "2 June 2023"),
    )
    assert first.questions[0] == Question(
        "a:0", "When did Ada move to Lima?", "2019", 2, evidence=first.turns[:1]
    )
    assert first.questions[1].evidence == first.turns[2:]
    assert first.questions[2] == Question("a:2", "What did Ada sell?", "", 5)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda r: r.pop("qa"), "record 2: 'qa' is missing"),
        (lambda r: r["qa"][1].pop("answer"), r"record 2, qa\[1\]: 'answer' is missing"),
        (lambda r: r["qa"][0].update(category=9), "from 1 to 5"),
        (lambda r: r["conversation"]["session_2"][1].update(text=None), r"session_2\[1\]: 'text'"),
        (lambda r: r.update(conversation={}), "no turns"),
    ],
)
def test_a_broken_record_is_named_and_the_others_are_read(locomo, damage, cause):
    records = json.loads(locomo.read_text())
    damage(records[1])
    locomo.write_text(json.dumps(records))
    sound, broken = read_locomo(locomo)
    assert re.search(cause, broken.error) and len(sound.questions) == 5


def test_a_repeated_id_is_refused(locomo):
    locomo.write_text(json.dumps(json.loads(locomo.read_text())[:1] * 2))
    with pytest.raises(jaxmem.InputError, match="used 2 times"):
        read_locomo(locomo)


def test_the_real_file_is_read_whole(public_data):
    episodes = read_locomo(public_data / "locomo/locomo6.json")
    assert [len(e.turns) for e in episodes] == [419, 369, 663, 629, 680, 675]
    assert [len(e.questions) for e in episodes] == [199, 105, 193, 260, 242, 158]
