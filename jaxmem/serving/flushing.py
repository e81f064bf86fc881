"""Writes observed messages into the weights on a thread of its own, while no reply is awaited."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from jaxmem.errors import InputError
from jaxmem.store.folder import MemoryFolder
from jaxmem.store.memory import Memory
from jaxmem.store.opening import OpenedFolder, open_user

_QUIET_SECONDS = 2.0
_MESSAGES = 8  # in one flush, during which `forget` must wait
_log = logging.getLogger(__name__)


class _StoppedError(Exception):
    """The flusher was closed."""


class Flusher:
    """Messages are on the disk before they get here, so stopping it at any time loses nothing."""

    def __init__(self, opened: OpenedFolder) -> None:
        self._opened, self._changed = opened, threading.Condition()
        self._due = dict.fromkeys([opened.folder, *opened.folder.users()])
        self._replies, self._quiet_at, self._closed = 0, time.monotonic() + _QUIET_SECONDS, False
        self._thread = threading.Thread(target=self._run, name="flusher", daemon=True)
        self._thread.start()

    def later(self, memory: Memory) -> None:
        """`memory` is the flusher's own, or that of one of its users."""
        with self._changed:
            self._due[memory.opened.folder] = None
            self._changed.notify_all()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """No flush starts during this block, or just after it."""
        with self._changed:
            self._replies += 1
        try:
            yield
        finally:
            with self._changed:
                self._replies, self._quiet_at = self._replies - 1, time.monotonic() + _QUIET_SECONDS
                self._changed.notify_all()

    def close(self) -> None:
        """Waits for the model's present step, and leaves the rest for the next flush."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._thread.join()

    def _next(self) -> MemoryFolder | None:
        with self._changed:
            while not self._closed:
                wait = self._quiet_at - time.monotonic()
                if self._due and not self._replies and wait <= 0:
                    del self._due[folder := next(iter(self._due))]
                    return folder
                self._changed.wait(wait if wait > 0 else None)
        return None

    def _report(self, stage: str, done: int, total: int) -> None:
        if self._closed:
            raise _StoppedError

    def _run(self) -> None:
        while folder := self._next():
            try:
                with folder.reading() as db:
                    pending = len(db.pending(_MESSAGES + 1))
                if pending:
                    own = folder == self._opened.folder
                    memory = Memory(
                        self._opened if own else open_user(self._opened, folder), self._report
                    )
                    memory.flush(_MESSAGES)
                    if pending > _MESSAGES:
                        self.later(memory)
            except _StoppedError:
                return
            except Exception as error:  # one memory's trouble must not stop the others' flushes
                expected = isinstance(error, InputError)
                _log.warning(
                    "Messages stay pending in %s. %s", folder.path, error, exc_info=not expected
                )
