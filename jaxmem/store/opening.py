"""Opens a memory's folder, or starts one, and loads one copy of the model for all memories."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from jaxmem.data.hub import DEFAULT_MODEL, checkpoint_folder, local_fingerprint
from jaxmem.errors import InputError, require
from jaxmem.models.checkpoint import load_config, load_model
from jaxmem.models.decoder import Decoder
from jaxmem.models.template import MARK, Template
from jaxmem.models.tokenizer import Tokenizer, load_tokenizer
from jaxmem.rollout.agents import Agent, seed_key
from jaxmem.rollout.extraction import Extractor
from jaxmem.rollout.params import prepare, prepare_once
from jaxmem.rollout.reader import make_reader, reading_model
from jaxmem.rollout.text_io import TextAgent
from jaxmem.store.folder import MemoryFolder
from jaxmem.store.log import Log, Origin, Usage, source_of
from jaxmem.store.settings import MemorySettings, fixed, restore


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


@lru_cache(maxsize=1)
def reader_for(base: LoadedModel, agent: Agent) -> tuple[Decoder, Template] | None:
    """The model with the trained reader merged into it, and the reader's prompt."""
    reader = make_reader(agent, base.model, base.tokenizer)
    return reader and (reading_model(base.model, reader.adapter), reader.template)


@lru_cache(maxsize=2)
def writer_for(base: LoadedModel, agent: Agent, seed: int) -> TextAgent:
    params = prepare_once(agent, base.model, base.tokenizer, seed, base.sha256)
    return TextAgent(agent, params, base.tokenizer)


class OpenedFolder(NamedTuple):
    folder: MemoryFolder
    base: LoadedModel
    settings: MemorySettings
    started: Log
    """The log as it was found."""

    def read(self) -> Log:
        """The log as it is now, with the model where it is now."""
        log, old = self.folder.read(), self.started
        now, then = ((x.model.sha256, x.settings, x.seed) for x in (log, old))
        require(now == then, f"{self.folder.path} now holds another memory. Open it again.")
        return replace(log, model=old.model)


def open_folder(
    folder: MemoryFolder, model: str | Path | None, changes: Sequence[str], seed: int | None
) -> OpenedFolder:
    require(
        model is None or isinstance(model, str | Path),
        "Pass the model's Hugging Face id or folder. Memories that name one model share it.",
    )
    old = None if folder.is_new() else folder.read()
    stored = old.settings if old else {}
    settings = restore(stored, changes)
    seed = seed if seed is not None else old.seed if old else 0
    seed_key(seed)
    # Against what the stored settings mean today, which may have more keys than they do.
    was = fixed(restore(stored, ())) | {"seed": old and old.seed}
    now = fixed(settings) | {"seed": seed}
    changed = [key for key in now if now[key] != was[key]]
    if old and changed and any(old.entries()):
        key = changed[0]
        raise InputError(
            f"The memory in {folder.path} was written with {key} = {was[key]!r}, not "
            f"{now[key]!r}. Leave that as it is, or learn into another folder."
            + " `jaxmem rewrite` changes the rule."
            * (key == "rule")
        )

    if old and (model is None or any(old.entries())):
        origin, checkpoint = locate(model, old.model)
    else:
        origin, checkpoint = locate(model or DEFAULT_MODEL, None)
    base = shared_base(checkpoint, origin.sha256, settings.dtype)
    if old and not changed and origin.sha256 == old.model.sha256:
        return OpenedFolder(folder, base, settings, replace(old, model=origin))

    prefix = base.tokenizer.chat([{"role": "user", "content": MARK}]).partition(MARK)[0]
    with folder.locked():
        if (None if folder.is_new() else folder.read()) == old:
            folder.write(log := Log(origin, seed, fixed(settings), prefix, (), (), Usage()))
            return OpenedFolder(folder, base, settings, log)
    return open_folder(folder, model, changes, seed)  # another process was first
