"""The reader: a LoRA that answers from evidence, or says that the evidence does not tell.

    found: 4417        the answer
    found: 4417 ??     the nearest answer, which is about something else
    unknown            nothing is near

The doubt comes last, since an answer is easier to check once it has been copied.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax

from jaxmem.data.bundled import READER
from jaxmem.models.adapter import Factors, with_factors
from jaxmem.models.decoder import Decoder
from jaxmem.models.signature import is_for
from jaxmem.models.template import Template, compile_prompt
from jaxmem.models.tokenizer import Tokenizer
from jaxmem.rollout.adapters import load_adapter
from jaxmem.rollout.agents import Agent
from jaxmem.rollout.prompts import ANSWER, CHAT, READ_TRAINED
from jaxmem.sampling.constraints import StopAt, token_set
from jaxmem.settings import AUTO

DECLINED = "I don't know. That is not mentioned."
FOUND, DOUBT, UNKNOWN = "found:", " ??", "unknown"


class Reader(NamedTuple):
    """A trained LoRA, with the prompt that it was trained under."""

    template: Template
    stop: StopAt
    adapter: Factors


def reader_template(tokenizer: Tokenizer) -> Template:
    return compile_prompt(READ_TRAINED, tokenizer, ["notes", "question"])


def make_reader(agent: Agent, model: Decoder, tokenizer: Tokenizer) -> Reader | None:
    """`auto` takes the bundled LoRA for its own model, unless the agent has a prompt of its own."""
    reads_text = agent.evidence or (agent.shows_context and not agent.reading.rule)
    if not (reads_text and (name := agent.answering.reader)):
        return None
    if name == AUTO and not (agent.prompt in (ANSWER, CHAT) and is_for(READER, model)):
        return None
    adapter = load_adapter(READER if name == AUTO else Path(name).expanduser(), "reader", model)
    stop = StopAt(token_set(tokenizer.line_ends, model.config.vocab_size))
    return Reader(reader_template(tokenizer), stop, adapter)


reading_model = jax.jit(with_factors)


def reader_prompt(
    template: Template, tokenizer: Tokenizer, lines: Sequence[str], question: str
) -> tuple[list[int], list[int]]:
    """The evidence, which questions can share, and the question."""
    [head], [before], [after] = (x.to_lists() for x in (template.head, *template.pieces))
    evidence = [token for line in lines for token in tokenizer.encode(line)]
    return head + evidence + before, tokenizer.encode(question.strip()) + after


def verdict(reply: str) -> tuple[str, bool]:
    """The answer for the user, and whether the evidence held one."""
    answer = reply.strip().removeprefix(FOUND).strip()
    known = bool(answer) and not (reply.strip().startswith(UNKNOWN) or answer.endswith(DOUBT))
    return answer if known else DECLINED, known


def for_a_chat(reply: str) -> str:
    """The reader often doubts a right answer, so a person is shown that answer with the doubt."""
    answer, known = verdict(reply.strip().removesuffix(DOUBT))
    return (
        f"I'm not sure. The nearest that I have: {answer}"
        if known and not verdict(reply)[1]
        else answer
    )
