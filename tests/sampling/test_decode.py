from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmem
from jaxmem.batching import take
from jaxmem.sampling.constraints import StopAt, token_set
from jaxmem.sampling.decode import generate, prefill
from jaxmem.sampling.sampler import GREEDY, Sampler
from jaxmem.tokens import Tokens
from tests.helpers import REFERENCES, assert_close, random_delta, stack

KEY = jax.random.key(0)
HEAD = [9, 8, 7, 6]
PROMPTS = [[10, 11, 12, 13, 14], [20], [30, 2, 32]]
WARM = Sampler(temperature=0.7)


def sample(model, prompts, delta=None, *, key=KEY, stops=(), sampler=GREEDY):
    return generate(
        model,
        prompts,
        key,
        max_tokens=6,
        constraint=StopAt(token_set(stops, model.config.vocab_size)),
        sampler=sampler,
        fast_weights=delta,
        prefix=prefill(model, Tokens.of(HEAD), delta),
    )


@pytest.mark.parametrize("scan_layers", [True, False])
@pytest.mark.parametrize("sampler", [GREEDY, WARM])
def test_cached_decoding_equals_a_full_forward_pass(checkpoint, scan_layers, sampler):
    model = jaxmem.load_model(checkpoint, "float32", scan_layers=scan_layers)
    delta = random_delta(model, 0)
    out = sample(model, Tokens.batch(PROMPTS), delta, sampler=sampler)
    for prompt, ids, log_probs in zip(PROMPTS, out.tokens.to_lists(), out.log_probs, strict=True):
        logits = jaxmem.logits(model, Tokens.batch([HEAD + prompt + ids], 16), delta)[0]
        logits = logits[len(HEAD + prompt) - 1 :][:6]
        expected = jax.nn.log_softmax(logits / (sampler.temperature or 1))[np.arange(6), ids]
        assert_close(log_probs, expected)
        assert (ids == logits.argmax(-1).tolist()) or sampler is WARM


def test_a_row_does_not_depend_on_its_padding_or_its_neighbours(model):
    keys = jax.random.split(KEY, 3)
    together = sample(model, Tokens.batch(PROMPTS), key=keys, sampler=WARM)
    for row, prompt in enumerate(PROMPTS):
        left_padded = jax.tree.map(lambda x: jnp.roll(x, 3), Tokens.batch([prompt], 8))
        alone = sample(model, left_padded, key=keys[row : row + 1], sampler=WARM)
        assert_close(take(alone, 0), take(together, row))


def test_a_row_ends_with_its_stop_token_and_an_empty_row_says_nothing(model):
    prompts = Tokens.batch([*PROMPTS[:2], []])
    free = sample(model, prompts).tokens.to_lists()
    stop = free[0][2]
    out = sample(model, prompts, stops=[stop])
    expected = [row[: row.index(stop) + 1] if stop in row else row for row in free]
    assert out.tokens.to_lists() == expected
    assert [len(row) for row in expected] == [3, 6, 0]
    assert not out.log_probs[~out.tokens.mask].any()


def test_each_episode_decodes_under_its_own_delta(model):
    deltas, prompts = [random_delta(model, seed) for seed in range(3)], Tokens.batch(PROMPTS)
    group = jax.vmap(lambda delta: sample(model, prompts, delta))(stack(deltas))
    assert_close(group, stack([sample(model, prompts, delta) for delta in deltas]))
    assert len({str(ids) for ids in group.tokens.ids}) == 3


@pytest.mark.parametrize("family", ["gemma3", "qwen3_next"])  # with a window, and with a state
def test_prompts_read_in_chunks_go_on_as_one_plain_pass_does(family):
    model = jaxmem.load_model(REFERENCES / family, "float32", scan_layers=True)
    rng, never = np.random.default_rng(0), StopAt(jnp.zeros(model.config.vocab_size, bool))
    ids, head = rng.integers(3, 60, (2, 3, 50)), [4, 5, 6]
    mask = rng.uniform(size=ids.shape) < np.array([[0.1, 0.3, 0.2], [0.6, 0.1, 0.5]])[..., None]
    prefix = prefill(model, Tokens.of(head))
    episode = partial(generate, model, key=KEY, max_tokens=2, constraint=never, prefix=prefix)
    drawn = jax.vmap(episode)(prompts := Tokens(ids, mask))
    rows = [head + x + y for x, y in zip(prompts.to_lists(), drawn.tokens.to_lists(), strict=True)]
    plain = np.asarray(jax.nn.log_softmax(jaxmem.logits(model, Tokens.batch(rows))))
    expected = [x[len(row) - 3 : len(row) - 1].max(1) for x, row in zip(plain, rows, strict=True)]
    assert_close(drawn.log_probs.reshape(6, 2), np.array(expected))


def test_prompts_that_are_all_empty_need_no_padding(model):
    assert sample(model, Tokens.batch([[], []])).tokens.to_lists() == [[], []]


def test_old_style_keys_work(model):
    prompts = Tokens.batch(PROMPTS)
    old = sample(model, prompts, key=jax.random.PRNGKey(0), sampler=WARM)
    assert_close(old, sample(model, prompts, sampler=WARM))


@pytest.mark.parametrize(
    ("sampler", "weights"),
    [
        (Sampler(1.0), [0.1, 0.5, 0.15, 0.25]),
        (Sampler(0.5), [0.01, 0.25, 0.0225, 0.0625]),
        (Sampler(1.0, top_k=2), [0, 0.5, 0, 0.25]),
        (Sampler(1.0, top_k=9), [0.1, 0.5, 0.15, 0.25]),
        (Sampler(1.0, top_p=0.8), [0, 0.5, 0.15, 0.25]),
        (Sampler(1.0, top_p=1e-6), [0, 1, 0, 0]),
        (Sampler(1.0, top_k=3, top_p=0.8), [0, 0.5, 0, 0.25]),
    ],
)
def test_tokens_are_drawn_from_the_worked_distribution(sampler, weights):
    logits, expected = jnp.log(jnp.array([0.1, 0.5, 0.15, 0.25])), np.divide(weights, sum(weights))
    ids, log_probs = jax.vmap(sampler.draw, (0, None))(jax.random.split(KEY, 4000), logits)
    np.testing.assert_allclose(np.bincount(ids, minlength=4) / 4000, expected, atol=0.03)
    np.testing.assert_allclose(np.exp(log_probs), expected[ids], rtol=1e-5)
