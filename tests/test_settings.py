import pytest

import jaxmem
from jaxmem.evaluation.entrants import make_entrants


def test_values_take_their_fields_types_and_are_checked_together():
    changes = [
        "span_tokens=2048",
        "context_budget=4096",
        "ridge.strength=9",
        "ridge.layers=[3, -1]",
    ]
    changes += ["extraction.question_aware=true", "prompts.read.system=12", r'prompts.task="a=b\n"']
    s = jaxmem.override(jaxmem.Settings(), changes)
    assert (s.span_tokens, s.ridge.layers, s.extraction.question_aware) == (2048, (3, -1), True)
    assert (repr(s.ridge.strength), s.prompts.read.system, s.prompts.task) == ("9.0", "12", "a=b\n")


@pytest.mark.parametrize(
    "change",
    [
        "span_tokens=2048",
        "ridge.steps=true",
        "ridge.step=nan",
        "ridge.layers=3",
        "extraction.sampler.top_p=0",
    ],
)
def test_a_wrong_value_is_refused_by_its_key(change):
    with pytest.raises(jaxmem.InputError, match=change.partition("=")[0]):
        jaxmem.override(jaxmem.Settings(), [change])


def test_every_public_name_resolves():
    assert [getattr(jaxmem, name).__name__ for name in jaxmem.__all__] == jaxmem.__all__


def test_settings_of_a_rule_that_is_not_chosen_are_warned_of(caplog):
    make_entrants(
        ["weights"], False, jaxmem.override(jaxmem.Settings(), ["rule=ridge", "ridge.slots=9"])
    )
    make_entrants(["weights", "tmem"], False, jaxmem.override(jaxmem.Settings(), ["sgd.rank=9"]))
    assert not caplog.text
    make_entrants(["weights"], False, jaxmem.override(jaxmem.Settings(), ["ridge.slots=9"]))
    assert "need rule=ridge" in caplog.text
