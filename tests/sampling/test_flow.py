import jax
import numpy as np
import pytest
from scipy.special import log_softmax

import jaxmem
from jaxmem.sampling.constraints import StopAt, token_set
from jaxmem.sampling.decode import generate
from jaxmem.sampling.flow import Guide, token_flows
from jaxmem.tokens import Tokens

PRIORS, POSTERIORS = [[10, 11, 12], [20]], [[10, 11, 12, 40, 41], [20, 40, 41]]


def log_probs(model, ids):
    logits = jaxmem.logits(model, Tokens.batch([ids], 16))[0, : len(ids)]
    return log_softmax(np.asarray(logits, np.float64), -1)


@pytest.mark.parametrize("which", ["checkpoint", pytest.param("hybrid", marks=pytest.mark.slow)])
def test_flows_are_differences_of_whole_passes_and_telescope(which, request):
    model = jaxmem.load_model(request.getfixturevalue(which), "float32", scan_layers=True)
    prompt, thought, cue, answer = [9, 8], [30, 31, 32], [7], [50, 51]

    def likelihood(seen):
        each = log_probs(model, prompt + thought[:seen] + cue + answer)
        return each[-3, answer[0]] + each[-2, answer[1]]

    flows = token_flows(
        model, *(Tokens.of(ids, len(ids) + 1) for ids in (prompt, thought, cue, answer))
    )
    np.testing.assert_allclose(flows, [*np.diff(list(map(likelihood, range(4)))), 0], atol=1e-3)
    assert flows.sum() == pytest.approx(likelihood(3) - likelihood(0), abs=1e-3)


def test_guided_decoding_equals_a_loop_and_a_tiny_nucleus_is_greedy(model):
    def decoded(top_p):
        return generate(
            model,
            Tokens.batch(PRIORS, 5),
            jax.random.key(0),
            max_tokens=4,
            constraint=StopAt(token_set((), model.config.vocab_size)),
            guide=Guide(Tokens.batch(POSTERIORS), top_p),
        ).tokens.to_lists()

    def loop(prior, posterior, top_p):
        ids = []
        for _ in range(4):
            before, after = (log_probs(model, context + ids)[-1] for context in (prior, posterior))
            ranked = np.argsort(-before)
            nucleus = ranked[: np.searchsorted(np.exp(before[ranked]).cumsum(), top_p) + 1]
            ids.append(int(max(nucleus, key=lambda token: after[token] - before[token])))
        return ids

    greedy = [loop(prior, prior, 0) for prior in PRIORS]
    guided = [loop(*both, 0.95) for both in zip(PRIORS, POSTERIORS, strict=True)]
    assert decoded(1e-6) == greedy != guided == decoded(0.95)


@pytest.mark.slow
def test_an_agent_decodes_by_flow(model, tokenizer, settings):
    def reply(*changes):
        agent, key = (
            jaxmem.make_agent("none", jaxmem.override(settings, changes)),
            jax.random.key(0),
        )
        reader = jaxmem.TextAgent.create(agent, model, tokenizer, key)
        return reader.ask(reader.read([], key), ["What is 2 and 2?"])[0].text

    assert reply() == reply("answering.flow=1e-6") != reply("answering.flow=0.95")
