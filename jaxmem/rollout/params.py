"""The arrays that all episodes of an agent share, and how they are made from text."""

import logging
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxmem import __version__
from jaxmem.data.cache import cache_folder
from jaxmem.data.files import digest, exclusively
from jaxmem.data.generic import generic_pairs
from jaxmem.errors import InputError, require
from jaxmem.memory.gated import Gated
from jaxmem.memory.graft import Graft
from jaxmem.memory.learned import save_params
from jaxmem.memory.ridge import Ridge
from jaxmem.memory.rows import WriteBatch, encode_pairs, make_lesson
from jaxmem.memory.sgd import Sgd
from jaxmem.models.decoder import Decoder
from jaxmem.models.mesh import off_the_mesh
from jaxmem.models.template import Prompt, Template, compile_prompt
from jaxmem.models.tokenizer import Tokenizer
from jaxmem.rollout.agents import Agent, seed_key
from jaxmem.rollout.composing import TextPrompt
from jaxmem.rollout.extraction import Extractor
from jaxmem.rollout.extractors import make_extractor
from jaxmem.rollout.managing import Manager, make_manager
from jaxmem.sampling.constraints import StopAt, token_set
from jaxmem.settings import Location, flatten
from jaxmem.tokens import Tokens

_OURS = (Gated, Graft, Ridge, Sgd)  # a subclass may have other parameters


class Params(NamedTuple):
    """θ₀, the write rule's parameters and the tokenised prompts, which all episodes share."""

    model: Decoder
    rule: Any
    """The write rule's parameters."""
    extractor: Extractor | None
    template: Template
    """The one prompt under which pairs are written and questions are asked."""
    end: Tokens
    """Closes a written answer."""
    stop: StopAt
    """Closes a sampled answer: a stop token or a line break."""
    newline: Tokens
    summariser: TextPrompt
    actor: TextPrompt
    manager: Manager | None
    posterior: Tokens
    """Follows a question in the second context of flow-guided decoding."""


def generic_lesson(template: Template, end: Tokens, tokenizer: Tokenizer) -> WriteBatch:
    """The ordinary pairs that a rule is calibrated on."""
    texts = generic_pairs()
    pairs = encode_pairs(tokenizer, [(pair.question, pair.answer) for pair in texts])
    return make_lesson(template, end, pairs._replace(sources=jnp.array([p.group for p in texts])))


def prepare(agent: Agent, model: Decoder, tokenizer: Tokenizer, key: Array) -> Params:
    """Tokenises the prompts and prepares the write rule, which may calibrate it on the model."""
    vocab_size, rule, prompt = model.config.vocab_size, agent.reading.rule, agent.prompt
    tokenizer.require_within(vocab_size)
    template = compile_prompt(prompt, tokenizer, ["notes", "question"])
    require(template.slots[0] == "notes", "In a prompt, {notes} must come before {question}.")
    newline = Tokens.of(tokenizer.encode("\n"))
    end = Tokens.of([tokenizer.end_of_turn]) if prompt.chat else newline

    def stop(prompt: Prompt) -> StopAt:
        tokens = tokenizer.stop_tokens if prompt.multiline else tokenizer.line_ends
        return StopAt(token_set(tokens, vocab_size))

    def composer(prompt: Prompt, *slots: str) -> TextPrompt:
        return TextPrompt(compile_prompt(prompt, tokenizer, slots), stop(prompt))

    summariser = composer(agent.prompts.summarise, "task", "earlier", "span")
    actor = composer(agent.prompts.act, "notes", "actions", "task")

    extractor = None
    if settings := agent.reading.extraction:
        extractor = make_extractor(settings, agent.prompts.extract, model, tokenizer)

    rule_params = None
    if rule is not None:
        require(
            "question" not in template.spaced,
            "In prompts.recall, {question} must not follow a space: an extracted question starts "
            "without one, and must be written with the tokens that it is asked with.",
        )
        rule_params = off_the_mesh(
            rule.prepare(model, generic_lesson(template, end, tokenizer), key)
        )
    manager = None
    if managing := agent.reading.managing:
        manager = make_manager(managing, agent.prompts.manage, tokenizer, vocab_size)
    return Params(
        model=model,
        rule=rule_params,
        extractor=extractor,
        template=template,
        end=end,
        stop=stop(prompt),
        newline=newline,
        summariser=summariser,
        actor=actor,
        manager=manager,
        posterior=Tokens.of(tokenizer.encode(agent.prompts.posterior)),
    )


def prepare_once(
    agent: Agent, model: Decoder, tokenizer: Tokenizer, seed: int, fingerprint: str
) -> Params:
    """`prepare`, through the cache. `fingerprint` stands for the model's weights."""
    rule, key = agent.reading.rule, seed_key(seed)
    if not isinstance(rule, Gated | Graft | Ridge | Sgd) or type(rule) not in _OURS or rule.learned:
        return prepare(agent, model, tokenizer, key)
    made_by = __version__, generic_pairs(), flatten(agent.prompts.recall)
    name = digest(fingerprint, model.embedding[...].dtype.name, flatten(rule), seed, made_by)
    path = cache_folder() / "calibrations" / f"{name}.safetensors"
    stored = replace(agent.reading, rule=replace(rule, learned=Location(str(path))))
    try:
        return prepare(replace(agent, reading=stored), model, tokenizer, key)
    except InputError:  # it is not there, or it is damaged
        params = jax.block_until_ready(prepare(agent, model, tokenizer, key))
    try:
        with exclusively(path.parent, wait=10):
            save_params(path, params.rule, rule, model, params.template.head)
    except InputError as error:
        logging.getLogger(__name__).warning("The calibration is not cached. %s", error)
    return params
