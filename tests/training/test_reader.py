from pathlib import Path

import jax
import pytest

import jaxmem
from jaxmem.data.readings import read_readings
from jaxmem.rollout.reader import DECLINED

CORPUS = """\
[3 May 2024] Bo: I sold it yesterday.
  > Sold when? yesterday
? When was it sold? = yesterday
? Who sold it? = Bo
? Why was it sold? = -
"""


@pytest.fixture
def corpus(tmp_path):
    (path := tmp_path / "corpus.txt").write_text(CORPUS)
    return path


def test_a_block_is_dated_as_evidence_is(corpus):
    [(lines, questions)] = read_readings(corpus)
    assert lines == [
        "[3 May 2024] Bo: I sold it yesterday (2 May 2024).\n",
        "[3 May 2024] Sold when? 2 May 2024\n",
    ]
    assert [answer for _, answer in questions] == ["2 May 2024", "Bo", ""]
    corpus.write_text(CORPUS + "\nCy: hello\n? Who?\n")
    with pytest.raises(jaxmem.InputError, match="block 2: expected"):
        read_readings(corpus)


def test_about_a_quarter_of_the_committed_questions_have_no_answer():
    readings = read_readings(Path(__file__).parents[2] / "experiments/reader/corpus")
    answers = [answer for reading in readings for _, answer in reading.questions]
    assert len(answers) > 2500 and 0.2 < answers.count("") / len(answers) < 0.3


@pytest.mark.slow
def test_a_reader_answers_and_declines_alike_in_an_agent_and_in_a_memory(
    corpus, checkpoint, model, tokenizer, tmp_path
):
    corpus.write_text(CORPUS.replace("  > Sold when? yesterday\n", ""))
    changes = ["objective=reader", f"model={checkpoint}", f"data.train={corpus}", "batch=1"]
    changes += ["steps=150", "adapter.rank=16", "learn.adapter=0.02"]
    jaxmem.train(jaxmem.override(jaxmem.Training(), changes), tmp_path / "run")
    [(_, pairs)] = read_readings(corpus)
    asked, expected = [q for q, _ in pairs], [(a or DECLINED, bool(a)) for _, a in pairs]

    changes, key = [f"answering.reader={tmp_path}/run/reader.safetensors"], jax.random.key(0)
    agent = jaxmem.make_agent("retrieval", jaxmem.override(jaxmem.Settings(), changes))
    agent = jaxmem.TextAgent.create(agent, model, tokenizer, key)
    read = agent.read([jaxmem.Turn("I sold it yesterday.", "Bo", "3 May 2024")], key)
    assert [(x.text, x.known) for x in agent.ask(read, asked)] == expected

    memory = jaxmem.Memory.open(tmp_path / "memory", checkpoint, settings=changes)
    said = {"role": "user", "name": "Bo", "content": "I sold it yesterday.", "time": "2024-05-03"}
    memory.observe(said)
    assert [(x.answer, x.known) for x in memory.ask([*asked, "Zebras?"])] == [
        *expected,
        (DECLINED, False),
    ]
    assert memory.ask("Zebras?")[0] == ("Zebras?", DECLINED, [], False)
