from pathlib import Path

import jax
import pytest

import jaxmem
from jaxmem.data.passages import read_passages
from jaxmem.rollout.extraction import Extraction
from jaxmem.rollout.extractors import make_extractor
from jaxmem.rollout.prompts import EXTRACT
from tests import tiny

CORPUS = """\
# 14 April 2015
Ilse: I sold it yesterday, to Bo.
- Who has it? Bo
- When? yesterday
Bo: ok!
"""


@pytest.fixture
def corpus(tmp_path):
    (path := tmp_path / "corpus.txt").write_text(CORPUS)
    return path


def test_a_passage_is_dated_as_a_span_is_and_its_facts_are_in_its_order(corpus):
    first, second = read_passages(corpus)
    assert first.text == "Ilse: I sold it yesterday (13 April 2015), to Bo.\n"
    assert [x[1:3] for x in first.facts] == [("13 April 2015", "When?"), ("Bo", "Who has it?")]
    assert second == ("Bo: ok!\n", [])
    corpus.write_text(CORPUS + "- Who? Cy\n")
    with pytest.raises(jaxmem.InputError, match="line 6: 'Cy' is not in its passage"):
        read_passages(corpus)


def test_rewordings_belong_to_the_pair_above_them(corpus):
    more = "- Who has it? Bo\n  = Whose is it?\n  ! Who had it?\n  = Who owns it?\n"
    corpus.write_text(CORPUS.replace("- Who has it? Bo\n", more))
    when, who = read_passages(corpus)[0].facts
    assert when[3:] == ([], []) and who[3:] == (["Whose is it?", "Who owns it?"], ["Who had it?"])


def test_the_committed_corpus_is_large_and_has_passages_without_facts():
    passages = read_passages(Path(__file__).parents[2] / "experiments/extractor/corpus")
    assert len({passage.text for passage in passages}) >= 3000
    assert sum(not passage.facts for passage in passages) > 100


@pytest.mark.slow
def test_an_extractor_learns_its_corpus_and_serves_only_its_model(
    corpus, checkpoint, model, tokenizer, hybrid, tmp_path
):
    changes = ["objective=extractor", f"model={checkpoint}", f"data.train={corpus}", "batch=1"]
    changes += ["steps=150", "adapter.rank=16", "learn.adapter=0.02"]
    jaxmem.train(jaxmem.override(jaxmem.Training(), changes), tmp_path / "run")
    adapter = tmp_path / "run/extractor.safetensors"
    changes = [s for s in tiny.SETTINGS if not s.startswith(("prompts.extract", "extraction"))]
    changes += [f"extraction.adapter={adapter}", "extraction.batch=2", "span_tokens=64"]
    agent = jaxmem.make_agent("weights", jaxmem.override(jaxmem.Settings(), changes))
    reader = jaxmem.TextAgent.create(agent, model, tokenizer, key := jax.random.key(0))
    turns = [("I sold it yesterday, to Bo.", "Ilse"), ("ok!", "Bo")]
    turns = [jaxmem.Turn(text, speaker=name, time="14 April 2015") for text, name in turns]
    notes = reader.read(turns, key).notes
    assert [note[:2] for note in notes] == [("When?", "13 April 2015"), ("Who has it?", "Bo")]
    with pytest.raises(jaxmem.InputError, match="another model"):
        make_extractor(Extraction(adapter=adapter), EXTRACT, jaxmem.load_model(hybrid), tokenizer)
