"""Opens a memory's folder, or starts one, and loads one copy of the model for all memories."""

import dataclasses
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from jaxmem.data.hub import DEFAULT_MODEL, checkpoint_folder, local_fingerprint
from jaxmem.errors import InputError, require
from jaxmem.models.adapter import as_fast_weights
from jaxmem.models.chat_template import always_thinks
from jaxmem.models.checkpoint import load_config, load_model
from jaxmem.models.decoder import Decoder
from jaxmem.models.fast_weights import FastWeights
from jaxmem.models.template import MARK, Template
from jaxmem.models.tokenizer import Tokenizer, load_tokenizer
from jaxmem.rollout.agents import Agent, seed_key
from jaxmem.rollout.extraction import Extractor
from jaxmem.rollout.params import prepare, prepare_once, require_fit
from jaxmem.rollout.reader import make_reader
from jaxmem.rollout.text_io import TextAgent
from jaxmem.store.database import Database
from jaxmem.store.folder import MemoryFolder
from jaxmem.store.log import Header, Origin, Usage, source_of
from jaxmem.store.settings import MemorySettings, fixed, require_effect, require_named, restore
from jaxmem.store.weights import weight_names

_LOADER, _LOADING = ThreadPoolExecutor(1, "loader"), threading.Lock()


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

    _loading: list[Future[Decoder]] = field(default_factory=list)

    def start_loading(self) -> Future[Decoder]:
        """On another thread, so that the first question's search runs meanwhile."""
        with _LOADING:
            if not self._loading:
                self._loading.append(_LOADER.submit(load_model, self.folder, self.dtype))
            return self._loading[0]

    @property
    def model(self) -> Decoder:
        try:
            return self.start_loading().result()
        except InputError:
            self._loading.clear()
            raise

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
def reader_for(base: LoadedModel, agent: Agent) -> tuple[FastWeights, Template] | None:
    """The trained reader's LoRA, and its prompt."""
    reader = make_reader(agent, base.model, base.tokenizer)
    return reader and (as_fast_weights(base.model, reader.adapter), reader.template)


@lru_cache(maxsize=2)
def writer_for(base: LoadedModel, agent: Agent, seed: int) -> TextAgent:
    params = prepare_once(agent, base.model, base.tokenizer, seed, base.sha256)
    return TextAgent(agent, params, base.tokenizer)


class OpenedFolder(NamedTuple):
    folder: MemoryFolder
    base: LoadedModel
    settings: MemorySettings
    header: Header
    """As it was found, but with the model where it is now."""

    def _checked(self, db: Database) -> Header:
        found = db.header()
        now, then = ((x.model.sha256, x.settings, x.seed) for x in (found, self.header))
        require(now == then, f"{self.folder.path} now holds another memory. Open it again.")
        return found

    @contextmanager
    def reading(self) -> Iterator[Database]:
        with self.folder.reading() as db:
            self._checked(db)
            yield db

    @contextmanager
    def writing(self) -> Iterator[Database]:
        with self.folder.writing() as db:
            if (found := self._checked(db)).model != self.header.model:
                db.set_header(replace(found, model=self.header.model))
            yield db


def _found(folder: MemoryFolder) -> tuple[Header | None, bool]:
    """The header, and whether there is a log."""
    if folder.is_new():
        return None, False
    with folder.reading() as db:
        db.check()
        return db.header(), db.holds_more_than(0)


def _prefix(tokenizer: Tokenizer) -> str:
    return tokenizer.chat([{"role": "user", "content": MARK}]).partition(MARK)[0]


def _with_pinned_template(folder: MemoryFolder, old: Header, tokenizer: Tokenizer) -> Header:
    """Format 1 wrote under each day's date, or into an open `<think>`. Such weights are deleted,
    and the log makes them again. A read-only folder keeps them."""
    thinks = always_thinks(tokenizer.chat_template, **tokenizer.special_tokens)
    if old.settings.get("rule") == "gated" or (_prefix(tokenizer) == old.prefix and not thinks):
        return old
    with suppress(InputError), folder.locked(wait=0), folder.writing() as db:
        if db.header() == old:
            folder.sweep("", ())
            name = weight_names(old, db.rows())[-1]
            db.set_header(old := replace(old, prefix=_prefix(tokenizer), weights=name))
    return old


def open_folder(
    folder: MemoryFolder, model: str | Path | None, changes: Sequence[str], seed: int | None
) -> OpenedFolder:
    require(
        model is None or isinstance(model, str | Path),
        "Pass the model's Hugging Face id or folder. Memories that name one model share it.",
    )
    old, written = _found(folder)
    stored = old.settings if old else {}
    require_named(stored, changes, folder.path)
    settings = restore(stored, changes)
    seed = seed if seed is not None else old.seed if old else 0
    seed_key(seed)
    # Against what the stored settings mean today, which may have more keys than they do.
    was = fixed(before := restore(stored, ())) | {"seed": old and old.seed}
    now = fixed(settings) | {"seed": seed}
    changed = [key for key in now if now[key] != was.get(key)]
    if changed and written:
        key = "rule" if "rule" in changed else changed[0]
        raise InputError(
            f"The memory in {folder.path} was written with {key} = {was[key]!r}, not "
            f"{now[key]!r}. Leave that as it is, or learn into another folder."
            + " `jaxmem rewrite` changes the rule."
            * (key == "rule")
        )
    require_effect(before, settings)

    if old and (model is None or written):
        origin, checkpoint = locate(model, old.model)
    else:
        require_fit(settings.agent("weights"), load_config(model or DEFAULT_MODEL))
        origin, checkpoint = locate(model or DEFAULT_MODEL, None)
    base = shared_base(checkpoint, origin.sha256, settings.dtype)
    if old and not changed and origin.sha256 == old.model.sha256:
        if old.weights is None:
            old = _with_pinned_template(folder, old, base.tokenizer)
        return OpenedFolder(folder, base, settings, replace(old, model=origin))

    folder.create(header := Header(origin, seed, fixed(settings), _prefix(base.tokenizer)))
    with folder.writing() as db:
        if db.header() == header or (db.header() == old and not db.holds_more_than(0)):
            db.set_header(header)
            return OpenedFolder(folder, base, settings, header)
    return open_folder(folder, model, changes, seed)  # another process was first


def open_user(opened: OpenedFolder, folder: MemoryFolder) -> OpenedFolder:
    """A user's memory starts with the model and the settings of the one that it is under."""
    if folder.is_new():
        folder.create(replace(opened.header, usage=Usage(), weights=""))
    header, _ = _found(folder)
    assert header is not None
    require(
        header.model.sha256 == opened.header.model.sha256,
        f"{folder.path} was written for another model than {opened.folder.path}.",
    )
    require_named(header.settings, [f"rule={opened.settings.rule}"], folder.path)
    of_call = {name: getattr(opened.settings, name) for name in ("answering", "extractor")}
    settings = dataclasses.replace(restore(header.settings, ()), **of_call)
    base = shared_base(opened.base.folder, opened.base.sha256, settings.dtype)
    return OpenedFolder(folder, base, settings, replace(header, model=opened.header.model))
