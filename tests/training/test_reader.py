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
? Who bought it? = - (Bo)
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
    assert [x[1:] for x in questions] == [
        ("2 May 2024", True),
        ("Bo", True),
        ("", False),
        ("Bo", False),
    ]
    corpus.write_text(CORPUS + "\nCy: hello\n? Who?\n")
    with pytest.raises(jaxmem.InputError, match="block 2: expected"):
        read_readings(corpus)


@pytest.mark.parametrize("name", ["corpus", "near-misses"])
def test_about_a_quarter_of_the_committed_questions_have_no_answer(name):
    readings = read_readings(Path(__file__).parents[2] / "experiments/reader" / name)
    right = [asked.right for reading in readings for asked in reading.questions]
    assert len(right) > 2500 and 0.2 < right.count(False) / len(right) < 0.3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (["start_from=reader.safetensors"], "start_from is for"),
        (["meta.whitening_tokens=8"], "whitening_tokens needs"),
        (["learn.metric_a=0.1"], "metric_a has no gradient"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(changes, message):
    with pytest.raises(jaxmem.InputError, match=message):
        jaxmem.override(jaxmem.Training(), changes)


@pytest.mark.slow
def test_a_reader_answers_and_declines_alike_in_an_agent_and_in_a_memory(
    corpus, checkpoint, model, tokenizer, tmp_path
):
    corpus.write_text(CORPUS.replace("  > Sold when? yesterday\n", ""))
    changes = ["objective=reader", f"model={checkpoint}", f"data.train={corpus}", "batch=1"]
    changes += ["steps=150", "adapter.rank=16", "learn.adapter=0.02"]
    jaxmem.train(jaxmem.override(jaxmem.Training(), changes), tmp_path / "run")
    changes += [f"start_from={tmp_path}/run/reader.safetensors", "steps=1", "learn.adapter=1e-9"]
    again = jaxmem.override(jaxmem.Training(), [*changes, "adapter.alpha=4"])
    jaxmem.train(again, tmp_path / "again")  # so what answers below went through `start_from`
    with pytest.raises(jaxmem.InputError, match="has another rank"):
        jaxmem.train(jaxmem.override(again, ["adapter.rank=2"]), tmp_path / "other")
    [(_, pairs)] = read_readings(corpus)
    asked = [question for question, *_ in pairs]
    expected = [(answer if right else DECLINED, right) for _, answer, right in pairs]

    changes, key = [f"answering.reader={tmp_path}/again/reader.safetensors"], jax.random.key(0)
    agent = jaxmem.make_agent("retrieval", jaxmem.override(jaxmem.Settings(), changes))
    agent = jaxmem.TextAgent.create(agent, model, tokenizer, key)
    read = agent.read([jaxmem.Turn("I sold it yesterday.", "Bo", "3 May 2024")], key)
    assert [(x.text, x.known) for x in agent.ask(read, asked)] == expected

    window = jaxmem.make_agent("window", jaxmem.override(jaxmem.Settings(), changes))
    window = jaxmem.TextAgent.create(window, model, tokenizer, key)
    assert window.ask(window.read(read.turns, key), asked[:1])[0].known is not None

    memory = jaxmem.Memory.open(tmp_path / "memory", checkpoint, settings=changes)
    said = {"role": "user", "name": "Bo", "content": "I sold it yesterday.", "time": "2024-05-03"}
    memory.observe(said)
    assert [(x.answer, x.known) for x in memory.ask([*asked, "Zebras?"])] == [
        *expected,
        (DECLINED, False),
    ]
    assert memory.ask("Zebras?")[0] == ("Zebras?", DECLINED, [], False)
