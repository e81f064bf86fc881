"""A memory's files. A change commits atomically, when `memory.json` is replaced."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from jaxmem.data.files import digest, exclusively, read_json_object, write_text
from jaxmem.errors import InputError, require
from jaxmem.store.log import Log, from_json, to_json

_WAIT_SECONDS = 5
_HARMLESS = {".lock", ".memory.json.partial", ".DS_Store", "Thumbs.db", "desktop.ini", ".gitkeep"}


@dataclass(frozen=True)
class MemoryFolder:
    """The paths, the lock and the manifest of one memory's folder."""

    path: Path

    @property
    def manifest(self) -> Path:
        return self.path / "memory.json"

    def unfinished(self, source: str) -> Path:
        """The pairs so far of a source that is being read."""
        return self.path / "unfinished" / digest(source)

    def weights(self, name: str) -> Path:
        return self.path / "weights" / f"{name}.safetensors"

    def is_new(self) -> bool:
        """Whether a memory could start here. A folder of other things is refused."""
        try:
            names = {path.name for path in self.path.iterdir()} - _HARMLESS
        except FileNotFoundError:
            return True
        except OSError as error:
            raise InputError(f"{self.path} cannot hold a memory: {error.strerror}.") from error
        require(
            not names or self.manifest.name in names,
            f"{self.path} is not a memory, and is not empty. Choose another folder.",
        )
        return not names

    def read(self) -> Log:
        require(not self.is_new(), f"There is no memory in {self.path}. Start one with `learn`.")
        return from_json(read_json_object(self.manifest), self.manifest)

    def write(self, log: Log) -> None:
        write_text(self.manifest, to_json(log))

    @contextmanager
    def locked(self, wait: float = _WAIT_SECONDS) -> Iterator[None]:
        with exclusively(self.path, wait):
            yield

    def sweep(self, weights: str, sources: Iterable[str]) -> None:
        """Deletes all weights but those named, and what is unfinished of `sources`."""
        for path in self.weights(weights).parent.glob("*.safetensors*"):
            if path != self.weights(weights):
                path.unlink()
        for source in sources:
            shutil.rmtree(self.unfinished(source), ignore_errors=True)
