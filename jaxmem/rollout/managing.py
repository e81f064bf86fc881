"""The `managed` agent's notes, which it edits inside the scan, as in Fine-Mem (arXiv 2601.08435).

INSERT: Noor lives in Tallinn.⏎UPDATE 2: Noor is a glassblower.⏎DELETE 1<stop>
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxmem.batching import select, take
from jaxmem.errors import require, require_positive
from jaxmem.models.decoder import Decoder
from jaxmem.models.template import Prompt, compile_prompt
from jaxmem.models.tokenizer import Tokenizer
from jaxmem.rollout.composing import TextPrompt, compose
from jaxmem.rollout.extraction import Action
from jaxmem.sampling.form import Form, Option, make_form
from jaxmem.sampling.sampler import GREEDY, Sampler
from jaxmem.tokens import Tokens, join

NOTHING, SKIP, INSERT, UPDATE, DELETE = range(5)


@dataclass(frozen=True)
class NoteEditConfig:
    """The limits and the sampler of the `managed` agent's note edits."""

    notes: int = 1024
    """The most that are kept. Past that, an INSERT is invalid."""
    note_tokens: int = 24
    edits: int = 8
    """The most in one step."""
    shown: int = 8
    """The notes most like the new text. Only these can be updated or deleted."""
    sampler: Sampler = GREEDY

    def __post_init__(self) -> None:
        require_positive(self, "notes", "note_tokens", "edits", "shown")
        require(self.shown <= self.notes, f"shown must be at most notes ({self.notes}).")


class Manager(NamedTuple):
    """The compiled prompt and form for note edits."""

    composer: TextPrompt
    labels: Tokens
    """A row for each note that is shown: its number."""


class Notebook(NamedTuple):
    """The `managed` agent's notes, as a table of fixed size."""

    texts: Tokens
    """[notes, note_tokens]. An empty row is free."""
    written_at: Int[Array, "notes"]
    """The write that gave each note its present text, counted from 0."""
    writes: Int[Array, ""]

    @classmethod
    def empty(cls, settings: NoteEditConfig) -> "Notebook":
        texts = Tokens.empty(settings.notes, settings.note_tokens)
        return cls(texts, jnp.zeros(settings.notes, jnp.int32), jnp.int32(0))


class Edits(NamedTuple):
    """The INSERT, UPDATE and DELETE operations of one step."""

    operations: Int[Array, "*edits"]
    numbers: Int[Array, "*edits"]
    """Which of the shown notes an UPDATE or a DELETE names, from 0."""
    texts: Tokens


def make_manager(
    settings: NoteEditConfig, prompt: Prompt, tokenizer: Tokenizer, vocab_size: int
) -> Manager:
    numbers, room = range(1, settings.shown + 1), settings.note_tokens
    options = [
        Option("SKIP", last=True),
        Option("INSERT:", room),
        *(Option(f"UPDATE {n}:", room) for n in numbers),
        *(Option(f"DELETE {n}") for n in numbers),
    ]
    form = make_form([options] * settings.edits, tokenizer, vocab_size, may_stop=True)
    template = compile_prompt(prompt, tokenizer, ["notes", "span"])
    labels = Tokens.batch([tokenizer.encode(f"{n}:") for n in numbers])
    return Manager(TextPrompt(template, form), labels)


def parse_edits(settings: NoteEditConfig, form: Form, tokens: Tokens) -> Edits:
    options, texts = form.parse(tokens)
    deletes, numbers = jnp.divmod(jnp.maximum(options - 2, 0), settings.shown)
    operations = jnp.minimum(options + 1, UPDATE) + deletes
    return Edits(operations, numbers, texts.pack(settings.note_tokens))


def most_alike(notebook: Notebook, text: Tokens, count: int, vocab_size: int) -> Array:
    """The notes that share most tokens with `text`, rare ones above all. Ties go to the newer."""
    ids, mask = notebook.texts
    uses = jnp.zeros(vocab_size).at[ids].add(mask)
    in_text = jnp.zeros(vocab_size, bool).at[text.ids].max(text.mask)
    shared = (in_text[ids] / jnp.maximum(uses[ids], 1)).sum(1, where=mask)
    return jnp.lexsort((-notebook.written_at, -shared, ~mask.any(1)))[:count]


def apply_edits(
    notebook: Notebook, shown: Int[Array, "shown"], edits: Edits
) -> tuple[Notebook, Bool[Array, "edits"]]:
    """Applies edits, and says which were valid. An invalid one changes nothing."""

    def apply(carry: tuple[Notebook, Array], edit: Edits) -> tuple[tuple[Notebook, Array], Array]:
        (book, there), (operation, number, text) = carry, edit
        free = book.texts.length == 0
        inserts, deletes = operation == INSERT, operation == DELETE
        row = jnp.where(inserts, free.argmax(), shown[number])
        changes = jnp.where(inserts, free.any(), (operation >= UPDATE) & there[number])
        texts = jax.tree.map(lambda x, new: x.at[row].set(new), book.texts, text)
        changed = book._replace(texts=texts, written_at=book.written_at.at[row].set(book.writes))
        there = there.at[number].min(~deletes)
        return (select(changes, changed, book), there), changes | (operation == SKIP)

    (book, _), valid = jax.lax.scan(apply, (notebook, notebook.texts.length[shown] > 0), edits)
    return book._replace(writes=book.writes + 1), valid


def manage(
    settings: NoteEditConfig,
    manager: Manager,
    model: Decoder,
    notebook: Notebook,
    text: Tokens,
    newline: Tokens,
    key: Array,
) -> tuple[Notebook, Action, Edits, Bool[Array, "edits"]]:
    """Reads a text beside the notes most like it, and edits them."""
    shown = most_alike(notebook, text, settings.shown, model.config.vocab_size)
    texts, form = take(notebook.texts, shown), manager.composer.constraint
    assert isinstance(form, Form)
    listed = join(manager.labels, texts, newline).where(texts.length > 0).flatten()
    _, action = compose(
        manager.composer, model, {}, key, form.longest, settings.sampler, notes=listed, span=text
    )
    edits = parse_edits(settings, form, take(action.generation.tokens, 0))
    notebook, valid = apply_edits(notebook, shown, edits)
    return notebook, action, edits, valid
