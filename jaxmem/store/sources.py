"""Changes to a log's sources: one is added, edited, moved or forgotten."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePath

from msgspec.structs import replace

from jaxmem.errors import require, unknown
from jaxmem.store.log import CHAT, Entry, Log, Part, label, source_of


def _with_parts(log: Log, parts: Sequence[Part]) -> Log:
    return replace(log, parts=tuple(part for part in parts if part.entries or part.forgotten))


def moved(log: Log, source: str, digest: str) -> Log | None:
    """The log with `source` in place of a file that held the same and is gone, if there is one."""
    same = (Path(part.source) for part in log.parts if part.digest == digest)
    old = next((str(path) for path in same if path.is_absolute() and not path.exists()), None)
    parts = [replace(part, source=source) if part.source == old else part for part in log.parts]
    return _with_parts(log, parts) if old and Path(source).is_absolute() else None


def edited(log: Log, source: str, digest: str, entries: Sequence[Entry]) -> tuple[Log, list[Entry]]:
    """The log with what the source still holds, each entry in its old place, and what is new.

    So an edit to one line does not make the others newer than their corrections.
    """
    gone = Counter(x for part in log.parts if part.source == source for x in part.forgotten)
    places = defaultdict(list)
    for place, entry in reversed(list(enumerate(entries))):
        places[entry.fingerprint].append(place)

    def kept(part: Part) -> Part:
        found = (
            replace(old, id=entries[places[old.fingerprint].pop()].id)
            for old in part.entries
            if places[old.fingerprint]
        )
        return replace(part, digest=digest, entries=tuple(found))

    parts = [kept(part) if part.source == source else part for part in log.parts]
    new = sorted(place for mark, left in places.items() for place in left[gone[mark] :])
    return _with_parts(log, parts), [entries[place] for place in new]


def without(log: Log, source: str, message: str | None = None) -> Log:
    """The log without a source, every file under a folder or, given an id, one message."""
    if message is None:
        parts = [part for part in log.parts if not PurePath(part.source).is_relative_to(source)]
        return replace(log, parts=tuple(parts), pending=() if source == CHAT else log.pending)

    def others(entries: tuple[Entry, ...]) -> tuple[Entry, ...]:
        return tuple(entry for entry in entries if entry.id != message)

    def cut(part: Part) -> Part:
        marks = (e.fingerprint for e in part.entries if e.id == message and source != CHAT)
        return replace(part, entries=others(part.entries), forgotten=(*part.forgotten, *marks))

    log = _with_parts(log, [cut(part) if part.source == source else part for part in log.parts])
    return replace(log, pending=others(log.pending)) if source == CHAT else log


def find(log: Log, name: str) -> tuple[str, str | None]:
    """What `name` means: a source, by the end of its path; `SOURCE#ID`; an id; or a folder."""
    sources = list(
        dict.fromkeys([*(part.source for part in log.parts), *[CHAT] * bool(log.pending)])
    )
    require(bool(sources), "The memory is empty, so there is nothing to forget.")
    require(bool(name.strip()), "Name a source or a message to forget.")
    messages = dict.fromkeys((source, entry.id) for source, entry in log.entries() if entry.id)

    def meant(text: str) -> list[str]:
        tail = PurePath(text).parts
        exact = [source for source in sources if source in (text, source_of(text))]
        return exact or [s for s in sources if tail and PurePath(s).parts[-len(tail) :] == tail]

    found: list[tuple[str, str | None]] = [(source, None) for source in meant(name)]
    for cut in (place for place, letter in enumerate(name) if letter == "#" and not found):
        found += [m for source in meant(name[:cut]) if (m := (source, name[cut + 1 :])) in messages]
    found = found or [message for message in messages if message[1] == name]
    if not found and any(PurePath(source).is_relative_to(source_of(name)) for source in sources):
        return source_of(name), None
    if not found:
        raise unknown("source or message", name, (PurePath(source).name for source in sources))
    choices = " or ".join(label(*choice) for choice in found[:3])
    require(len(found) == 1, f"{name!r} could be {choices}. Give it in full.")
    return found[0]
