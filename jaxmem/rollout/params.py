"""The arrays that all episodes of an agent share, and how they are made from text."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxmem import __version__
from jaxmem.data.cache import cache_folder
from jaxmem.data.files import digest, exclusively
from jaxmem.data.generic import generic_pairs
from jaxmem.errors import InputError, require
from jaxmem.memory.gated import Gated, GatedParams
from jaxmem.memory.graft import Graft, GraftParams
from jaxmem.memory.learned import load_like, load_params, names_file, save_params
from jaxmem.memory.ridge import Ridge, RidgeParams
from jaxmem.memory.rows import WriteBatch, encode_pairs, make_lesson
from jaxmem.memory.sgd import Sgd, SgdParams
from jaxmem.models.config import DecoderConfig
from jaxmem.models.decoder import Decoder
from jaxmem.models.mesh import off_the_mesh
from jaxmem.models.template import Prompt, Template, compile_prompt
from jaxmem.models.tokenizer import Tokenizer
from jaxmem.rollout.agents import Agent, AgentSettings, make_agent, seed_key
from jaxmem.rollout.composing import TextPrompt
from jaxmem.rollout.extraction import Extractor
from jaxmem.rollout.extractors import make_extractor
from jaxmem.rollout.managing import Manager, make_manager
from jaxmem.sampling.constraints import StopAt, token_set
from jaxmem.settings import flatten
from jaxmem.tokens import Tokens

# A subclass may have other parameters.
_OURS: dict[type, type] = {
    Gated: GatedParams,
    Graft: GraftParams,
    Ridge: RidgeParams,
    Sgd: SgdParams,
}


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


def require_fit(agent: Agent, config: DecoderConfig) -> None:
    """Refuses a rule for a model that lacks its projections, before the weights are downloaded."""
    if isinstance(rule := agent.reading.rule, Graft | Ridge | Sgd) and not rule.learned:
        rule.sites(config)


def prepare(agent: Agent, model: Decoder, tokenizer: Tokenizer, key: Array) -> Params:
    """Tokenises the prompts and prepares the write rule, which may calibrate it on the model."""
    params, rule = _without_rule(agent, model, tokenizer), agent.reading.rule
    if rule is None:
        return params
    generic = generic_lesson(params.template, params.end, tokenizer)
    return params._replace(rule=off_the_mesh(_rule_params(rule, model, generic, key)))


def prepare_writer(
    settings: AgentSettings, model: Decoder, tokenizer: Tokenizer, key: Array
) -> Params:
    """`prepare`, for `weights` with ready pairs, which needs no extractor."""
    agent = make_agent("weights", settings)
    writer = replace(agent, reading=replace(agent.reading, extraction=None))
    return prepare(writer, model, tokenizer, key)


def _rule_params(rule: Any, model: Decoder, generic: WriteBatch, key: Array) -> Any:
    """Our rules load their own `learned` file. A user's only has to name it."""
    if type(rule) in _OURS or not names_file(rule):
        return rule.prepare(model, generic, key)
    like = replace(rule, learned="").prepare(model, generic, key)
    return load_like(Path(rule.learned), like, rule, model, generic.prefix)


def _without_rule(agent: Agent, model: Decoder, tokenizer: Tokenizer) -> Params:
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

    if rule is not None:
        require(
            "question" not in template.spaced,
            "In prompts.recall, {question} must not follow a space: an extracted question starts "
            "without one, and must be written with the tokens that it is asked with.",
        )
    manager = None
    if managing := agent.reading.managing:
        manager = make_manager(managing, agent.prompts.manage, tokenizer, vocab_size)
    return Params(
        model=model,
        rule=None,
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
    if type(rule) not in _OURS or names_file(rule):
        return prepare(agent, model, tokenizer, key)
    params = _without_rule(agent, model, tokenizer)
    # The gate is calibrated on bare questions, so one calibration serves every prompt and seed.
    prompt, under = Tokens.empty(0), None
    if not isinstance(rule, Gated):
        prompt, under = params.template.head, (flatten(agent.prompts.recall), seed)
    name = digest(fingerprint, model.dtype_name, flatten(rule), __version__, generic_pairs(), under)
    path = cache_folder() / "calibrations" / f"{name}.safetensors"
    with suppress(InputError):  # it is not there, or it is damaged
        return params._replace(rule=load_params(path, _OURS[type(rule)], rule, model, prompt))
    params = jax.block_until_ready(prepare(agent, model, tokenizer, key))
    try:
        with exclusively(path.parent, wait=10):
            save_params(path, params.rule, rule, model, prompt)
    except InputError as error:
        logging.getLogger(__name__).warning("The calibration is not cached. %s", error)
    return params
