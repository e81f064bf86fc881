import re

import jax
import jax.numpy as jnp
import pytest

from jaxmem.rollout.managing import (
    Notebook,
    NoteEditConfig,
    apply_edits,
    make_manager,
    most_alike,
    parse_edits,
)
from jaxmem.rollout.prompts import MANAGE
from jaxmem.sampling.decode import generate
from jaxmem.sampling.sampler import Sampler
from jaxmem.tokens import Tokens

SETTINGS = NoteEditConfig(notes=11, note_tokens=8, edits=4, shown=11)


@pytest.fixture(scope="module")
def form(model, tokenizer):
    return make_manager(SETTINGS, MANAGE, tokenizer, model.config.vocab_size).composer.constraint


@jax.jit
def edited(form, book, tokens):
    return apply_edits(book, jnp.arange(SETTINGS.shown), parse_edits(SETTINGS, form, tokens))


def test_sampled_edits_are_well_formed_and_act_as_on_a_list(model, tokenizer, form):
    prompts, key = Tokens.batch([[9]] * 48), jax.random.key(0)
    rows = generate(
        model, prompts, key, max_tokens=form.longest, constraint=form, sampler=Sampler(9)
    )
    book, notes, seen = Notebook.empty(SETTINGS), [None] * SETTINGS.notes, set()
    for step, ids in enumerate(rows.tokens.to_lists()):
        there, valid = [note is not None for note in notes], []
        for line in tokenizer.decode(ids).removesuffix("\n").split("\n"):
            found = re.fullmatch(r"(SKIP)|(INSERT):(.+)|(UPDATE) (\d+):(.+)|(DELETE) (\d+)", line)
            operation, *rest = filter(None, found.groups())
            if operation == "INSERT":
                if works := None in notes:
                    notes[notes.index(None)] = step, rest[0]
            elif operation != "SKIP" and (works := there[number := int(rest[0]) - 1]):
                notes[number] = (step, rest[1]) if operation == "UPDATE" else None
                there[number] = operation == "UPDATE"
            valid.append(operation == "SKIP" or works)
            seen.add((operation, valid[-1]))
        book, found = edited(form, book, Tokens.of(ids, form.longest))
        assert found.tolist() == valid + [False] * (SETTINGS.edits - len(valid))
        kept = zip(book.written_at.tolist(), book.texts.to_lists(), strict=True)
        assert [(at, tokenizer.decode(text)) if text else None for at, text in kept] == notes
    assert len(seen) == 7  # each operation has worked, and all but SKIP have failed


def test_the_notes_shown_are_those_with_the_texts_rare_tokens_and_then_the_newest():
    texts = Tokens.batch([[1, 2], [], [1, 3], [1, 4], [5, 6]])
    book = Notebook(texts, jnp.array([0, 9, 1, 2, 3]), jnp.int32(4))
    assert most_alike(book, Tokens.of([1, 2], 4), 5, 8).tolist() == [0, 3, 2, 4, 1]
