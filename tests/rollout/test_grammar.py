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


SOURCE = "[4 May]\nBo: Ada has the key (a big one) to the door | gate.\n"


def follow(grammar, prompt, ids):
    """The place after `ids`, or None if the grammar forbids one of them."""
    at = grammar.start(prompt)
    for token in ids:
        if grammar.finished(at) or not grammar.allowed(at)[token]:
            return None
        at = grammar.advance(at, token)
    return at


def test_written_pairs_are_allowed_and_have_the_ids_they_are_asked_with(tokenizer, grammar):
    pairs = [("Who has the key?", "Ada"), ("When is it?", "4 May")]
    ids = tokenizer.encode("\n".join(f"- {answer}|{question}" for question, answer in pairs))
    ids.append(tokenizer.end_of_turn)
    assert grammar.finished(follow(grammar, Tokens.of(tokenizer.encode(SOURCE), 64), ids))
    expected = encode_pairs(tokenizer, pairs)
    for parsed, half in zip(grammar.parse(Tokens.of(ids, 64)), expected, strict=False):
        assert parsed.to_lists() == [*half.to_lists(), []]
    cut_off = grammar.parse(Tokens.of(ids[:-2], 64))
    assert [half.mask.any(1).tolist() for half in cut_off] == [[True, False, False]] * 2


@pytest.mark.parametrize(
    ("source", "text", "allowed"),
    [
        (SOURCE, " has the key|", True),
        (SOURCE, " has key|", False),
        (SOURCE, " Cy|", False),
        (SOURCE, " Ad|", False),
        (SOURCE, " Ada|Who?\n- Ada|", False),
        (SOURCE, " the key|What?\n- the door|", True),
        (" 東京に", "京|", True),
        (" Ring 555 01 now", " 555|", False),
        (" Ring 555 01 now", " 01|", False),
        (" Ring 5 1 now", " 5 1|", True),
        (" on EL-5, or", " EL|", False),
        (" on EL-5, or", " EL-5|", True),
        (" at 1,3.", " 1|", False),
        (" code 12345678 now", " 12345|", False),
    ],
)
def test_an_answer_is_whole_words_of_the_prompt_that_start_at_a_new_place(
    tokenizer, grammar, source, text, allowed
):
    at = follow(grammar, Tokens.of(tokenizer.encode(source), 64), tokenizer.encode("-" + text))
    assert (at is not None) == allowed


def test_one_token_may_close_both_a_question_and_its_line(tokenizer, grammar):
    grammar = grammar.replace(closes_line=grammar.closes_line.at[510].set(True))
    ids = [*tokenizer.encode("- Ada|Who has it"), 510, *tokenizer.encode("- the key|What?")]
    assert follow(grammar, Tokens.of(tokenizer.encode(SOURCE)), ids) is not None
    questions, _ = grammar.parse(Tokens.of(ids))
    assert [tokenizer.decode(q) for q in questions.to_lists()] == ["Who has it?", "What?", ""]


@pytest.mark.parametrize("urge_to_end", [0.0, 2.0])
def test_any_walk_through_the_grammar_is_a_list_of_pairs(tokenizer, grammar, urge_to_end):
    bias = urge_to_end * (grammar.bounds.blank | grammar.has_mark) - 2 * grammar.stops
    start = grammar.start(Tokens.of(tokenizer.encode(SOURCE), 64))

    def step(at, key):
        token = jax.random.categorical(key, jnp.where(grammar.allowed(at), bias, -jnp.inf))
        return grammar.advance(at, token), Tokens(token, ~grammar.finished(at))

    keys = jax.random.split(jax.random.key(0), (200, 3 * (6 + 12 + 3)))
    _, walks = jax.vmap(lambda keys: jax.lax.scan(step, start, keys))(keys)
    questions, answers = (half.to_lists() for half in jax.vmap(grammar.parse)(walks))
    counts, words = set(), SOURCE
    for row, ids in enumerate(walks.to_lists()):
        assert ids[-1] in tokenizer.stop_tokens or tokenizer.decode(ids).count("?") == 3
        assert max(ids) < 500  # neither an added token nor an id that the tokenizer lacks
        expected = re.findall(r"( [^|\n]*)\|([^?\n]+\?)", tokenizer.decode(ids))
        mine = zip(answers[3 * row : 3 * row + 3], questions[3 * row : 3 * row + 3], strict=True)
        assert [(tokenizer.decode(a), tokenizer.decode(q)) for a, q in mine if q or a] == expected
        assert all(q[0] != " " and a.strip() and a.strip() in words for a, q in expected)
        counts.add(len(expected))
    assert counts == {0, 1, 2, 3}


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
