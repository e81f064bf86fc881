"""The `personal` benchmark's episodes: each person's files, read as `learn` reads them."""

from pathlib import Path

from jaxmem.data.dates import date_in
from jaxmem.data.episodes import Episode, Turn, with_controls
from jaxmem.data.personal import Personal, people, questions_about
from jaxmem.data.user_files import read_files
from jaxmem.store.entries import as_turn, entries_of
from jaxmem.store.settings import MemorySettings


def _turns(person: Path) -> tuple[Turn, ...]:
    return tuple(
        as_turn(entry, MemorySettings.roles)
        for path, records in read_files([person]).items()
        for entry in entries_of(records, date_in(path.stem), path.stem)
    )


def personal_episodes(settings: Personal) -> list[Episode]:
    return with_controls([Episode(p.name, _turns(p), questions_about(p)) for p in people(settings)])
