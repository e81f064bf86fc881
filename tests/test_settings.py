import re
from collections import Counter
from pathlib import Path

import pytest

import jaxmem
from jaxmem.evaluation.agent_specs import make_specs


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


def test_each_class_has_a_name_of_its_own():
    sources = "".join(path.read_text() for path in Path(jaxmem.__file__).parent.rglob("*.py"))
    names = Counter(re.findall(r"^class _?(\w+)", sources, re.MULTILINE))
    assert len(names) > 100 and [name for name, count in names.items() if count > 1] == []


def test_settings_of_a_rule_that_is_not_chosen_are_warned_of(caplog):
    make_specs(
        ["weights"], False, jaxmem.override(jaxmem.Settings(), ["rule=ridge", "ridge.slots=9"])
    )
    make_specs(["weights", "tmem"], False, jaxmem.override(jaxmem.Settings(), ["sgd.rank=9"]))
    assert not caplog.text
    make_specs(["weights"], False, jaxmem.override(jaxmem.Settings(), ["ridge.slots=9"]))
    assert "need rule=ridge" in caplog.text
