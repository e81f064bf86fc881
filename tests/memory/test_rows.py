import jax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxmem
from jaxmem.memory.rows import pack_rows
from jaxmem.tokens import Tokens
from tests.memory.oracles import FACTS


def test_a_row_is_the_chat_with_only_the_reply_as_target(tokenizer, lesson):
    built = lesson(FACTS[:1])
    turns = {"system": "Hi.", "user": "Who has the key?", "assistant": " Ada"}
    chat = tokenizer.chat([{"role": r, "content": c} for r, c in turns.items()], reply=False)
    row = built.prefix.to_lists()[0] + built.rows.tokens.to_lists()[0]
    assert row == tokenizer.encode_markup(chat.removesuffix("\n"))
    targets = Tokens(built.rows.tokens.ids, built.rows.targets).to_lists()
    assert targets == [tokenizer.encode_markup(" Ada<|im_end|>")]


def test_an_empty_half_is_refused(lesson):
    with pytest.raises(jaxmem.InputError, match="Pair 2"):
        lesson([FACTS[0], ("Why?", " ")])


@given(st.lists(st.tuples(st.integers(1, 16), st.integers(1, 15)), max_size=10))
def test_packing_keeps_every_token_and_target_in_order(lesson, lengths):
    built = lesson([("?" * q, "!" * a) for q, a in lengths], 10)
    batches = jax.jit(pack_rows, static_argnums=(1, 2))(built, 128, 40)
    rows = built.rows
    assert batches.tokens.flatten().to_lists() == rows.tokens.flatten().to_lists()
    targets = Tokens(rows.tokens.ids, rows.targets).flatten().to_lists()
    assert batches.targets.flatten().to_lists() == targets
    following = jax.vmap(lambda b: b.tokens.ids[0, b.places + 1])(batches)
    assert Tokens(following, batches.targets.mask).flatten().to_lists() == targets
