"""A memory's files, which only their owner may read, and transactions on its database."""

import hashlib
import json
import os
import shutil
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from jaxmem.data.files import digest, exclusively, make_private, read_json_object, write_text
from jaxmem.data.json_records import Record
from jaxmem.errors import InputError, require
from jaxmem.store.database import Database
from jaxmem.store.log import FORMAT, Header
from jaxmem.store.migration import from_format_1
from jaxmem.store.tables import SCHEMA

WAIT_SECONDS = 60
_BUSY_SECONDS = 600  # committing the largest file takes minutes
_HARMLESS = {".lock", ".DS_Store", "Thumbs.db", "desktop.ini", ".gitkeep"}
_NOT_DAMAGE = ("BUSY", "FULL", "IOERR", "READONLY", "CANTOPEN", "PERM", "NOMEM")


def _committed(db: Database) -> None:
    if db.unindexed or db.outdated:
        from jaxmem.store.search import update_index  # it is slow to import

        update_index(db)
    db.connection.commit()


@dataclass(frozen=True)
class MemoryFolder:
    """The paths, the lock and the database of one memory."""

    path: Path

    @property
    def manifest(self) -> Path:
        return self.path / "memory.json"

    @property
    def database(self) -> Path:
        return self.path / "memory.db"

    @property
    def _next_database(self) -> Path:
        return self.path / ".memory.db.partial"

    def unfinished(self, source: str) -> Path:
        """The pairs so far of a source that is being read."""
        return self.path / "unfinished" / digest(source)

    def weights(self, name: str) -> Path:
        return self.path / "weights" / f"{name}.safetensors"

    def of_user(self, user: str) -> "MemoryFolder":
        """Named by a hash, so that no name can act as a path."""
        name = hashlib.sha256(user.encode(errors="surrogatepass")).hexdigest()[:32]
        return MemoryFolder(self.path / "users" / name)

    def users(self) -> list["MemoryFolder"]:
        return [MemoryFolder(path.parent) for path in self.path.glob("users/*/memory.json")]

    def is_new(self) -> bool:
        """Whether a memory could start here. A folder of other things is refused."""
        try:
            names = {path.name for path in self.path.iterdir()} - _HARMLESS
        except FileNotFoundError:
            return True
        except OSError as error:
            raise InputError(f"{self.path} cannot hold a memory: {error.strerror}.") from error
        names = {name for name in names if not name.startswith(".memory.")}
        require(
            not names or self.manifest.name in names,
            f"{self.path} is not a memory, and is not empty. Choose another folder.",
        )
        return not names

    def require_memory(self) -> None:
        require(not self.is_new(), f"There is no memory in {self.path}. Start one with `learn`.")

    def create(self, header: Header) -> None:
        """Does nothing if another process was first."""
        make_private(self.path)
        with self.locked():
            if self.is_new():
                self._install(lambda db: db.set_header(header))

    @contextmanager
    def reading(self) -> Iterator[Database]:
        """One consistent view."""
        with self._connected("BEGIN") as db:
            yield db

    @contextmanager
    def writing(self) -> Iterator[Database]:
        """A transaction, which is on the disk when the block ends, unless it was rolled back."""
        require(os.access(self.path, os.W_OK), f"Cannot write in {self.path}.")
        with self._connected("BEGIN IMMEDIATE") as db:
            yield db
            if db.connection.in_transaction:
                _committed(db)

    @contextmanager
    def locked(self, wait: float | None = None) -> Iterator[None]:
        """Held by all that change the weights. `observe` does not, and so never waits for them."""
        with exclusively(self.path, WAIT_SECONDS if wait is None else wait, private=True):
            yield

    def sweep(self, weights: str | None, sources: Iterable[str]) -> None:
        """Deletes all weights but those named, and what is unfinished of `sources`."""
        for path in (self.path / "weights").glob("*.safetensors*"):
            if weights is not None and path != self.weights(weights):
                path.unlink()
        for source in sources:
            shutil.rmtree(self.unfinished(source), ignore_errors=True)

    @contextmanager
    def _connected(self, begin: str) -> Iterator[Database]:
        with self._explained(), closing(self._connection()) as connection:
            # A rollback journal is deleted by its commit, where a write-ahead log keeps old pages.
            for pragma in ("secure_delete = ON", "synchronous = EXTRA", "cache_size = -65536"):
                connection.execute(f"PRAGMA {pragma}")
            connection.execute("PRAGMA temp_store = MEMORY")
            connection.execute(begin)
            yield Database(connection)

    def _connection(self) -> sqlite3.Connection:
        if (old := self._format_1()) and not os.access(self.path, os.W_OK):
            return _filled(":memory:", old)
        if old or not self.database.exists():
            with self.locked():
                self._finish_installing()
        address = f"{self.database.absolute().as_uri()}?mode=rw"
        return sqlite3.connect(address, _BUSY_SECONDS, isolation_level=None, uri=True)

    def _format_1(self) -> Callable[[Database], None] | None:
        """What fills a database from the manifest, if that is of the first format."""
        self.require_memory()
        fields = read_json_object(self.manifest)
        version = Record(fields, str(self.manifest), "a jaxmem memory").get("format", int)
        require(
            version <= FORMAT,
            f"{self.manifest} has the format {version}, and this jaxmem reads up to {FORMAT}. "
            "Upgrade jaxmem to open it.",
        )
        return partial(from_format_1, fields, self.manifest) if version < FORMAT else None

    def _finish_installing(self) -> None:
        if old := self._format_1():
            require(
                not self.database.exists(),
                f"{self.path} holds two memories: memory.json of format 1, and memory.db.",
            )
            self._install(old)
        elif not self.database.exists():
            require(self._next_database.exists(), f"{self.path} is damaged: memory.db is missing.")
            self._next_database.replace(self.database)

    def _install(self, fill: Callable[[Database], None]) -> None:
        """The folder becomes the new memory in one step, when its manifest is replaced."""
        for path in self.path.glob(f"{self._next_database.name}*"):
            path.unlink()
        self._next_database.touch(0o600)
        try:
            with self._explained():
                _filled(self._next_database, fill).close()
        except InputError:
            self._next_database.unlink()
            raise
        for path in (self.path, *(x for x in self.path.rglob("*") if not x.is_symlink())):
            with suppress(OSError):  # some file systems have no permissions
                path.chmod(0o700 if path.is_dir() else 0o600)
        write_text(self.manifest, json.dumps({"format": FORMAT}) + "\n", private=True)
        self._next_database.replace(self.database)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            if (
                getattr(error, "sqlite_errorname", "")
                .removeprefix("SQLITE_")
                .startswith(_NOT_DAMAGE)
            ):
                raise InputError(f"Cannot use {self.database}: {error}.") from error
            raise InputError(
                f"{self.database} is damaged ({error}), and is left as it is. Restore a backup."
            ) from error


def _filled(path: Path | str, fill: Callable[[Database], None]) -> sqlite3.Connection:
    connection = sqlite3.connect(path, isolation_level=None)
    connection.executescript(f"{SCHEMA} PRAGMA secure_delete = ON; BEGIN;")
    fill(db := Database(connection))
    _committed(db)
    return connection
