"""Identifies a memory's base model, and loads one copy that all memories share."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

from jaxmem.data.hub import checkpoint_folder, local_fingerprint
from jaxmem.errors import InputError, require
from jaxmem.models.checkpoint import load_config, load_model
from jaxmem.models.decoder import Decoder
from jaxmem.models.tokenizer import Tokenizer, load_tokenizer
from jaxmem.rollout.agents import Agent, seed_key
from jaxmem.rollout.calibrations import prepare_once
from jaxmem.rollout.extraction import Extractor
from jaxmem.rollout.params import prepare
from jaxmem.rollout.text_io import TextAgent
from jaxmem.store.log import Origin, source_of


def locate(model: str | Path | None, stored: Origin | None) -> tuple[Origin, Path]:
    """Finds the checkpoint, and refuses one whose hash differs from the `stored` one's."""
    if stored and stored.revision and model in (None, stored.name):
        return stored, checkpoint_folder(stored.name, weights=True, revision=stored.revision)
    if stored and model is None:
        require(
            Path(stored.name).is_dir(),
            f"This memory's model was in {stored.name}. Name the folder that it is in now.",
        )
        model = stored.name
    assert model is not None
    load_config(model)  # first, so that a refusal costs no download
    folder, local = checkpoint_folder(model, weights=True), Path(model).expanduser().is_dir()
    name, revision = (source_of(model), "") if local else (str(model), folder.name)
    origin = Origin(name, revision, local_fingerprint(folder) or "")
    if stored and origin.sha256 != stored.sha256:
        why = f"{name} is another model" if name != stored.name else "its files have since changed"
        raise InputError(
            f"This memory was written for the model {stored.name}, and {why}. Fast weights fit "
            "only the model that they were written for: use that one, or another folder."
        )
    return stored if stored and stored.revision else origin, folder.resolve()


@dataclass(frozen=True, eq=False)
class LoadedModel:
    """θ₀ and its tokenizer, each loaded when it is first needed."""

    folder: Path
    sha256: str
    dtype: str

    @cached_property
    def model(self) -> Decoder:
        return load_model(self.folder, self.dtype)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.folder)


shared_base = lru_cache(maxsize=2)(LoadedModel)


@lru_cache(maxsize=2)
def extractor_for(base: LoadedModel, agent: Agent) -> Extractor:
    params = prepare(agent, base.model, base.tokenizer, seed_key(0))
    assert params.extractor is not None
    return params.extractor


@lru_cache(maxsize=2)
def writer_for(base: LoadedModel, agent: Agent, seed: int) -> TextAgent:
    params = prepare_once(agent, base.model, base.tokenizer, seed, base.sha256)
    return TextAgent(agent, params, base.tokenizer)
