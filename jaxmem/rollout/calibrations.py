"""Caches a write rule's calibration on disk, for each model."""

import logging
from dataclasses import replace

import jax

from jaxmem import __version__
from jaxmem.data.cache import cache_folder
from jaxmem.data.files import digest, exclusively
from jaxmem.data.generic import generic_pairs
from jaxmem.errors import InputError
from jaxmem.memory.graft import Graft
from jaxmem.memory.learned import save_params
from jaxmem.memory.ridge import Ridge
from jaxmem.memory.sgd import Sgd
from jaxmem.models.decoder import Decoder
from jaxmem.models.tokenizer import Tokenizer
from jaxmem.rollout.agents import Agent, seed_key
from jaxmem.rollout.params import Params, prepare
from jaxmem.settings import Location, flatten

_OURS = (Graft, Ridge, Sgd)  # a subclass may have other parameters


def prepare_once(
    agent: Agent, model: Decoder, tokenizer: Tokenizer, seed: int, fingerprint: str
) -> Params:
    """`prepare`, through the cache. `fingerprint` stands for the model's weights."""
    rule, key = agent.reading.rule, seed_key(seed)
    if not isinstance(rule, Graft | Ridge | Sgd) or type(rule) not in _OURS or rule.learned:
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
