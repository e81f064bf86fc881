"""Opening a memory's folder, or starting one, with the model and settings that fit it."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from jaxmem.data.hub import DEFAULT_MODEL
from jaxmem.errors import InputError, require
from jaxmem.models.template import MARK
from jaxmem.rollout.agents import seed_key
from jaxmem.store.base import LoadedModel, locate, shared_base
from jaxmem.store.folder import MemoryFolder
from jaxmem.store.log import Log, Usage
from jaxmem.store.settings import MemorySettings, fixed, restore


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
