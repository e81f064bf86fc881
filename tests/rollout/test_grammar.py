import re

import jax
import jax.numpy as jnp
import pytest

from jaxmem.memory.rows import Pairs, encode_pairs
from jaxmem.rollout.extraction import with_newest
from jaxmem.rollout.grammar import pair_grammar
from jaxmem.tokens import Tokens


@pytest.fixture(scope="module")
def grammar(tokenizer):
    return pair_grammar(tokenizer, 520, pairs=3, question_tokens=12, answer_tokens=6)


def test_written_pairs_are_allowed_and_have_the_ids_they_are_asked_with(tokenizer, grammar):
    pairs = [("Who has the key?", "Ada"), ("When is it?", "4 May?")]
    ids = tokenizer.encode("\n".join(" ".join(pair) for pair in pairs))
    ids.append(tokenizer.end_of_turn)
    at = grammar.start()
    for token in ids:
        assert grammar.allowed(at)[token] and not grammar.finished(at)
        at = grammar.advance(at, token)
    assert grammar.finished(at)
    expected = encode_pairs(tokenizer, pairs)
    for parsed, half in zip(
        grammar.parse(Tokens.of(ids, grammar.max_tokens)), expected, strict=False
    ):
        assert parsed.to_lists() == [*half.to_lists(), []]


@pytest.mark.parametrize("urge_to_end", [0.0, 4.0])
def test_any_walk_through_the_grammar_is_a_list_of_pairs(tokenizer, grammar, urge_to_end):
    bias = urge_to_end * (grammar.stops | grammar.blank | grammar.has_mark)

    def step(at, key):
        token = jax.random.categorical(key, jnp.where(grammar.allowed(at), bias, -jnp.inf))
        return grammar.advance(at, token), Tokens(token, ~grammar.finished(at))

    keys = jax.random.split(jax.random.key(0), (200, grammar.max_tokens))
    _, walks = jax.vmap(lambda keys: jax.lax.scan(step, grammar.start(), keys))(keys)
    questions, answers = (half.to_lists() for half in jax.vmap(grammar.parse)(walks))
    counts = set()
    for row, ids in enumerate(walks.to_lists()):
        assert ids[-1] in tokenizer.stop_tokens or tokenizer.decode(ids).count("\n") == 3
        assert max(ids) < 500  # neither an added token nor an id that the tokenizer lacks
        expected = re.findall(r"([^?\n]+\?)( [^\n]*)", tokenizer.decode(ids))
        mine = zip(questions[3 * row : 3 * row + 3], answers[3 * row : 3 * row + 3], strict=True)
        assert [(tokenizer.decode(q), tokenizer.decode(a)) for q, a in mine if q or a] == expected
        assert all(q[0] != " " and a.strip() for q, a in expected)
        counts.add(len(expected))
    assert counts >= ({0, 1, 2} if urge_to_end else {3})


def test_the_text_memory_keeps_the_newest_whole_pairs(tokenizer, grammar):
    lines = ["Who rang? Bo\n", "Who left? Ada\n", "Who won? Cy\n"]
    width = len(tokenizer.encode(lines[1] + lines[2])) + 2
    earlier = Tokens.of(tokenizer.encode(lines[0]), width)
    pairs: Pairs = encode_pairs(tokenizer, [("Who left?", "Ada"), ("Who won?", "Cy")])
    assert (
        tokenizer.decode(with_newest(earlier, pairs, grammar).to_lists()[0]) == lines[1] + lines[2]
    )
    unchanged = with_newest(earlier, pairs.where(jnp.zeros(2, bool)), grammar)
    assert unchanged.to_lists() == earlier.to_lists()
