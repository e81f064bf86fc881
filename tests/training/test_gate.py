import jax
import pytest

import jaxmem
from jaxmem.memory.bank import slot_scores
from tests import tiny

PAIRS = {"Where does Ada live?": "Lima", "What does Bo keep?": "bees", "Who is Cy?": "a cook"}
REWORDED = ["Name her town", "Which insects are his?", "That man's job is what?"]
NEAR = ["Where does Bo live?", "What does Ada keep?", "Who is Ada?"]


@pytest.fixture
def configured(checkpoint, tmp_path):
    (corpus := tmp_path / "corpus").mkdir()
    facts = zip(PAIRS.items(), REWORDED, NEAR, strict=True)
    text = "".join(
        f"It is {a}.\n- {q} {a}\n  = {same}\n  ! {near}\n" for (q, a), same, near in facts
    )
    (corpus / "people.txt").write_text(text)
    (corpus / "plain.txt").write_text("It is red.\n- What colour? red\n")
    changes = ["objective=gate", f"model={checkpoint}", f"data.train={corpus}", "batch=1"]
    changes += ["gated.sharpness=20", "gated.overlap=0.1", "steps=150", "learn.key_map=0.02"]
    return lambda *more: jaxmem.override(jaxmem.Training(), [*tiny.SETTINGS, *changes, *more])


@pytest.mark.slow
def test_a_learned_gate_opens_for_rewordings_and_shuts_for_near_misses(
    configured, model, tokenizer, tmp_path
):
    def replies(settings):
        agent, key = jaxmem.make_agent("weights", settings), jax.random.key(0)
        reader = jaxmem.TextAgent.create(agent, model, tokenizer, key)
        memory, _ = jaxmem.write_all(
            settings.gated, model, reader.params.rule, reader.lesson(list(PAIRS.items()))
        )
        asked = jaxmem.Tokens.batch([tokenizer.encode(text) for text in REWORDED + NEAR])
        scores = slot_scores(model, memory.fast_weights, asked)
        return [int(x.argmax()) if x.max() > reader.params.rule.threshold else None for x in scores]

    config = configured("learn.threshold=0.02", "learn.sharpness=0.02")
    jaxmem.train(config, out := tmp_path / "run")
    learned = jaxmem.override(jaxmem.Settings(), [], out / "settings.toml")
    assert replies(config) != replies(learned) == [0, 1, 2, None, None, None]


def test_what_a_gate_cannot_learn_from_is_refused(configured, tmp_path):
    for change, cause in [
        ("learn.step_size=0.1", "only key_map, threshold and sharpness"),
        ("rule=sgd", "needs rule = gated"),
        (f"data.train={tmp_path / 'corpus/plain.txt'}", "has no rewordings"),
        (f"data.held_out={tmp_path / 'corpus/people.txt'}", "also held out"),
    ]:
        with pytest.raises(jaxmem.InputError, match=cause):
            jaxmem.train(configured(change), tmp_path / "run")
