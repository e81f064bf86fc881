"""Builds a model's extractor: a trained LoRA with a short prompt, or a prompt with examples."""

from collections.abc import Callable
from pathlib import Path

import jax.numpy as jnp

from jaxmem.data.bundled import EXTRACTOR
from jaxmem.errors import require
from jaxmem.models.decoder import Decoder
from jaxmem.models.signature import is_for
from jaxmem.models.template import Prompt, compile_prompt
from jaxmem.models.tokenizer import Tokenizer
from jaxmem.rollout.adapters import load_adapter
from jaxmem.rollout.extraction import Extraction, Extractor
from jaxmem.rollout.grammar import pair_grammar
from jaxmem.rollout.prompts import EXTRACT, EXTRACT_TRAINED
from jaxmem.sampling.constraints import spelled_like
from jaxmem.settings import AUTO


def adapter_file(settings: Extraction, prompt: Prompt, model: Decoder) -> Path | None:
    """`auto` takes the bundled LoRA for its own model, unless the prompt holds anything new."""
    if settings.adapter != AUTO:
        return Path(settings.adapter).expanduser() if settings.adapter else None
    usual = prompt == EXTRACT and not (settings.question_aware or settings.earlier_tokens)
    return EXTRACTOR if usual and is_for(EXTRACTOR, model) else None


def make_extractor(
    settings: Extraction, prompt: Prompt, model: Decoder, tokenizer: Tokenizer
) -> Extractor:
    path = adapter_file(settings, prompt, model)
    if path:
        require(prompt == EXTRACT, "extraction.adapter has its own prompt. Leave prompts.extract.")
        prompt = EXTRACT_TRAINED
    vocab_size = model.config.vocab_size
    grammar = pair_grammar(
        tokenizer,
        vocab_size,
        pairs=settings.pairs,
        question_tokens=settings.question_tokens,
        answer_tokens=settings.answer_tokens,
        examples=[reply for _, reply in prompt.examples],
    )
    stamp: list[Callable[[str], bool]] = [
        lambda text: text.startswith("["),
        lambda text: text.rstrip("\n").endswith("]"),
        lambda text: "\n" in text,
    ]
    return Extractor(
        compile_prompt(prompt, tokenizer, ["task", "earlier", "span"]),
        grammar,
        load_adapter(path, "extractor", model) if path else {},
        jnp.stack([spelled_like(tokenizer, vocab_size, test) for test in stamp]),
    )
