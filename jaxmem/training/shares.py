"""Lets each process of a run read only the examples that it works on.

The leader alone parses and checks the data. It stores the examples where every process can seek.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from typing import Any

import jax
import msgspec
from etils import epath

from jaxmem.data.episodes import Episode
from jaxmem.data.examples import Example
from jaxmem.models.processes import from_leader, in_all, leads, my_share
from jaxmem.training.config import Training
from jaxmem.training.splits import Splits, load_examples

_TYPES: dict[str, Any] = {"grpo": Episode, "sft": Example}


class Selection(Sequence[Any]):
    """The examples at `indices`. Each is read only when it is asked for."""

    def __init__(self, examples: Sequence[Any], indices: Sequence[int]) -> None:
        self._examples, self._indices = examples, indices

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        return self._examples[self._indices[index]]


class StoredExamples(Sequence[Any]):
    """MessagePack records in one file, which begin at `offsets`."""

    def __init__(self, path: epath.Path, offsets: Sequence[int], kind: Any) -> None:
        self._path, self._offsets, self._kind = path, offsets, kind

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: Any) -> Any:
        number = range(len(self))[index]
        start, end = self._offsets[number], self._offsets[number + 1]
        with self._path.open("rb") as file:
            file.seek(start)
            return msgspec.msgpack.decode(file.read(end - start), type=self._kind)


def share_of(examples: Sequence[Any]) -> Selection:
    return Selection(examples, my_share(len(examples)) if examples else ())


def _storable(config: Training, splits: Splits) -> bool:
    """A tool or a simulated user is code, which each process has to make for itself."""
    episodes = (e for split in splits.values() for e in split if isinstance(e, Episode))
    return config.objective in _TYPES and not any(e.task or e.scenario for e in episodes)


def load_once(config: Training) -> Splits:
    """`load_examples`. Only the leader's has any, if `shared` can bring them to the others."""
    splits: dict[str, Sequence[Any]] = {}

    def load() -> bool:
        splits.update(load_examples(config))
        return _storable(config, splits)

    return splits if from_leader(load) or leads() else load_examples(config)


@contextmanager
def shared(config: Training, splits: Splits, folder: epath.Path) -> Iterator[Splits]:
    """The splits of `load_once`, in every process. Their files last as long as the block."""
    if jax.process_count() == 1 or not from_leader(lambda: _storable(config, splits)):
        yield splits
        return

    def store(name: str) -> list[int]:
        path = folder / f"{name}.examples"
        stack.callback(path.unlink, missing_ok=True)
        with path.open("wb") as file:
            records = map(msgspec.msgpack.encode, splits[name])
            return [0, *accumulate(map(file.write, records))]

    with ExitStack() as stack:
        offsets = from_leader(lambda: {name: store(name) for name in splits})
        kind = _TYPES[config.objective]
        yield {n: StoredExamples(folder / f"{n}.examples", x, kind) for n, x in offsets.items()}
        in_all(lambda: None)  # none is still reading
