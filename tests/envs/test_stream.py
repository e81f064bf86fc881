import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxmem
from jaxmem import Turn
from jaxmem.envs.spans import cut_spans, split_tokens
from jaxmem.envs.stream import StreamShape, stream_segments

TEXTS = st.lists(st.text("ab .?é🍐\n", max_size=60), max_size=6)


@given(TEXTS, st.booleans())
def test_spans_fit_and_lose_no_character(tokenizer, texts, join_turns):
    turns = [Turn(text, "Z", f"{index // 2}") for index, text in enumerate(texts)]
    spans = cut_spans(turns, tokenizer, StreamShape(64, 20, join_turns))
    decoded = [tokenizer.decode(span.ids) for span in spans]
    assert all(len(span.ids) <= 20 for span in spans)
    assert all(re.match(r"\[\d\]\nZ:", text) for text in decoded)
    assert re.sub(r"\[\d\]|Z:|\s", "", "".join(decoded)) == "".join("".join(texts).split())


def test_a_long_turn_is_cut_between_sentences_and_short_ones_may_be_joined(tokenizer):
    def cut(turns, shape):
        return [tokenizer.decode(span.ids) for span in cut_spans(turns, tokenizer, shape)]

    long = [Turn("It is in the water. It is in the tree.", "A")]
    assert cut(long, StreamShape(64, 15)) == ["A: It is in the water.\n", "A: It is in the tree.\n"]
    short = [Turn("a", "A", "1"), Turn("b", "B", "1"), Turn("c", "A", "2")]
    assert cut(short, StreamShape(64, 32, True)) == ["[1]\nA: a\nB: b\n[2]\nA: c\n"]
    assert len(cut(short, StreamShape(64, 32))) == 3


def test_a_span_with_no_room_for_text_is_refused(tokenizer):
    with pytest.raises(jaxmem.InputError, match="span_tokens"):
        cut_spans([Turn("Hi", "Ada", "8 May 2023")], tokenizer, StreamShape(64, 8))


@given(st.lists(st.integers(1, 8), max_size=20))
def test_segments_hold_every_span_once_within_the_budget_then_end(lengths):
    spans = [[index] * length for index, length in enumerate(lengths)]
    segments = stream_segments(spans, StreamShape(16, 8), steps=2)
    assert [row for s in segments for row in s.spans.to_lists() if row] == spans
    assert all(
        s.spans.ids.shape == (2, 3, 8) and s.spans.length.sum(1).max() <= 16 for s in segments
    )
    done = [bool(flag) for s in segments for flag in s.done]
    filled = [bool(n) for s in segments for n in s.spans.length.sum(1)]
    assert sum(done) == 1 and done.index(True) == sum(filled)


@pytest.mark.parametrize("room", range(16, 24))
def test_no_cut_falls_inside_a_word_or_a_number(room, tokenizer):
    whole = ["Go", "0113 496 0877", "or", "Wolverhampton", "at", "1,370.50", "+44 7700 9001"] * 3
    pieces = split_tokens(tokenizer.encode(" " + " ".join(whole)), tokenizer, room)
    texts = [tokenizer.decode(piece) for piece in pieces]
    assert len(texts) > 2 and "".join(texts).split() == " ".join(whole).split()
    assert all(sum(text.count(word) for text in texts) == 3 for word in whole if len(word) > 2)


@pytest.mark.parametrize(
    "whole", ["Dr. Voss", "St. Mary", "J. R. Ode", "March 3rd", "2 May", "Ada Voss", "\n2. eggs"]
)
def test_no_cut_falls_inside_a_name_or_a_date_or_after_the_number_of_an_item(whole, tokenizer):
    for words in range(4, 24):
        text = f" {'so ' * words}{whole} {'on ' * 24}"
        texts = [tokenizer.decode(x) for x in split_tokens(tokenizer.encode(text), tokenizer, 24)]
        assert "".join(texts) == text and any(whole.strip() in piece for piece in texts)
