"""Model-written texts about invented people, and ways to compare memories."""

import json

import jax
import numpy as np

import jaxmem
from jaxmem.store.slots import read_bank
from jaxmem.store.spans import pair_contexts
from jaxmem.tokens import Tokens

PAIRS = {"Who keeps bees?": "Ada", "Where is the key?": "shed", "What did Bo sell?": "a kayak"}
OTHER_PAIRS = {"Who keeps bees?": "Cy", "What is the code?": "4417"}
NOTES = "# Ines\n\nShe tunes pianos in Porto.\n\nHer van is a green Berlingo.\n"
CHAT = [
    {"role": "user", "name": "Noor", "content": "My cat is called Quillon.", "id": "m1"},
    {"role": "assistant", "content": "I guess that Quillon is a Siamese.", "id": "m2"},
    {"role": "user", "name": "Noor", "content": "My locker is number 7731.", "id": "m3"},
]
_logits = jax.jit(jaxmem.logits)


def write_pairs(path, pairs):
    path.write_text("question,answer\n" + "".join(f"{q},{a}\n" for q, a in pairs.items()))
    return path


def write_chat(path, messages):
    path.write_text("".join(json.dumps(message) + "\n" for message in messages))
    return path


def asked(tokenizer, question):
    return tokenizer.encode_markup(tokenizer.chat([{"role": "user", "content": question}]))


def pairs_of(memory):
    return [(pair["question"], pair["answer"]) for pair in memory.show()["pairs"]]


def delta_of(memory):
    """Its own Δ, where `fast_weights` gives a bank as a LoRA."""
    delta, (_, base, settings, _) = memory.replier.state().fast_weights, memory.opened
    with memory.opened.reading() as db:
        contexts = pair_contexts(db.rows(), base.tokenizer, settings)
        topics = [topic for [topic] in db.execute("SELECT topic FROM slots")]
        return delta or read_bank(db, topics, base.tokenizer, contexts)


def unfinished_slots(memory):
    with memory.opened.reading() as db:
        return db.value("SELECT count(unfinished) FROM slots")


def logits_of(memory, model, tokenizer):
    """On a written question, where Δ fires, and on arbitrary tokens."""
    ids = np.array([[*asked(tokenizer, "Who keeps bees?"), *range(3, 40)]])
    question = Tokens.batch([tokenizer.encode("Who keeps bees?")])
    return np.asarray(_logits(model, ids, jaxmem.open_gate(model, delta_of(memory), question)))


def files_in(folder):
    return {p: p.read_bytes() for p in folder.rglob("*") if p.is_file() and p.name != ".lock"}
