"""Δ as an index: how near each extracted pair is to a question, by the gate of a bank."""

from collections.abc import Sequence
from functools import partial

import jax
import numpy as np
from jax.sharding import Mesh

from jaxmem.batching import bucket
from jaxmem.memory.bank import Bank, question_hashes, slot_scores
from jaxmem.models.decoder import Decoder
from jaxmem.models.mesh import filling
from jaxmem.models.sharding import in_parts, mesh_of
from jaxmem.models.tokenizer import Tokenizer
from jaxmem.rollout.notes import Note
from jaxmem.tokens import Tokens

LONGEST_QUESTION = 128  # tokens that the gate reads
_BATCH = 16

_question_hashes = jax.jit(question_hashes)


def as_gate_input(tokenizer: Tokenizer, questions: Sequence[str], rows: int) -> Tokens:
    """In one of two widths. A question that is too long is empty, and opens nothing."""
    ids = [tokenizer.encode(text.strip()) for text in questions]
    ids = [row if len(row) <= LONGEST_QUESTION else [] for row in ids]
    width = 32 if max(map(len, ids), default=0) <= 32 else LONGEST_QUESTION
    return Tokens.batch(ids + [[]] * (rows - len(ids)), width)


@partial(jax.jit, static_argnames="mesh")
def _on_mesh(mesh: Mesh, model: Decoder, bank: Bank, questions: Tokens) -> jax.Array:
    return in_parts(lambda both, part: slot_scores(*both, part), mesh, (model, bank), questions)


def gate_scores(
    model: Decoder,
    tokenizer: Tokenizer,
    bank: Bank,
    notes: Sequence[Note],
    questions: Sequence[str],
) -> np.ndarray:
    """[questions, notes]: the score of the slot with each note's question, over θ, or 0."""
    written = as_gate_input(tokenizer, [note.question for note in notes], bucket(len(notes), 256))
    held = {tuple(x): n for n, x in enumerate(bank.slots.question_hashes.tolist()) if any(x)}
    hashes = _question_hashes(bank.encoder, written).tolist()[: len(notes)]
    slots = np.array([held.get(tuple(x), -1) for x in hashes], int)
    size = filling(mesh := mesh_of(model), _BATCH)
    starts, score = range(0, len(questions), size), partial(_on_mesh, mesh) if mesh else slot_scores
    batches = (as_gate_input(tokenizer, questions[n : n + size], size) for n in starts)
    scores = [np.zeros((0, len(bank.slots.keys))), *(score(model, bank, x) for x in batches)]
    of_notes = np.concatenate(scores)[: len(questions), slots].clip(0) * (slots >= 0)
    return of_notes / float(bank.threshold)


def recall_scores(notes: Sequence[Note], answers: Sequence[str]) -> np.ndarray:
    """The same for a Δ with no gate: 1 where a note has the answer that Δ gave."""
    same = [[note.answer == answer for note in notes] for answer in answers]
    return np.array(same, float).reshape(len(answers), len(notes))
