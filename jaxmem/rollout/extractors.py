"""Builds a model's extractor: a trained LoRA with a short prompt, or a prompt with examples."""

import json
from collections.abc import Callable
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from jaxmem.data.arrays import load_arrays, save_arrays
from jaxmem.data.bundled import EXTRACTOR
from jaxmem.errors import require
from jaxmem.models.adapter import Factors
from jaxmem.models.decoder import Decoder
from jaxmem.models.fast_weights import LowRank
from jaxmem.models.signature import describe_model, is_for
from jaxmem.models.template import Prompt, compile_prompt
from jaxmem.models.tokenizer import Tokenizer
from jaxmem.rollout.extraction import AUTO, Extraction, Extractor
from jaxmem.rollout.grammar import pair_grammar
from jaxmem.rollout.prompts import EXTRACT, EXTRACT_TRAINED
from jaxmem.sampling.constraints import spelled_like

FORMAT = 1


def save_adapter(path: Path, factors: Factors, model: Decoder) -> None:
    """In float16, with any scale already in B."""
    arrays = {
        f"{name}/{part}": np.asarray(x, np.float16)
        for name, change in factors.items()
        for part, x in change._asdict().items()
    }
    about = {"format": FORMAT, "extractor": True} | describe_model(model)
    save_arrays(path, arrays, {"jaxmem": json.dumps(about)})


def load_adapter(path: Path, model: Decoder) -> Factors:
    arrays, metadata = load_arrays(path)
    about = json.loads(metadata.get("jaxmem", "{}"))
    require("extractor" in about, f"{path} is not an extractor.safetensors of `jaxmem train`.")
    require(about["format"] <= FORMAT, f"{path} is from a newer jaxmem. Upgrade to read it.")
    require(is_for(path, model), f"{path} was trained for another model.")
    return {
        name: LowRank(*(jnp.asarray(arrays[f"{name}/{part}"], jnp.float32) for part in "ab"))
        for name in {key.partition("/")[0] for key in arrays}
    }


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
        load_adapter(path, model) if path else {},
        jnp.stack([spelled_like(tokenizer, vocab_size, test) for test in stamp]),
    )
