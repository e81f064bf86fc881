"""Each benchmark's episodes as a TFDS data set, which needs no TensorFlow.

`eval` and `train` take a published benchmark's episodes from it, so its file is parsed only once.
"""

import io
import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from operator import itemgetter
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import tensorflow_datasets as tfds

from jaxmem import __version__
from jaxmem.data.cache import cache_folder
from jaxmem.data.episodes import Episode, Turn
from jaxmem.data.files import digest, exclusively, sha256, whole_characters
from jaxmem.errors import InputError, require
from jaxmem.evaluation.benchmarks import Benchmark, Request, find_benchmark
from jaxmem.evaluation.experiment import settings_for
from jaxmem.evaluation.settings import OF_THE_RUN, Settings
from jaxmem.settings import describe

_EPISODE = ("id", "error", "unrelated_id")
_TURN = ("text", "speaker", "time")
_OPTIONAL = ("pair", "stated")
_QUESTION = ("id", "text", "preface", "answer")
_LISTS = ("aliases", "groups", "rubrics")


class _Episodes(tfds.core.GeneratorBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
    """An example for each episode: in the split `test`, or in `broken` if it has an error."""

    VERSION = tfds.core.Version("2.1.0")

    def __init__(self, benchmark: Benchmark, request: Request, folder: Path) -> None:
        self._benchmark, self._request = benchmark, request
        super().__init__(data_dir=folder, file_format="array_record")

    def download_and_prepare(self, **options: Any) -> None:
        local = tfds.download.DownloadConfig(try_download_gcs=False)
        super().download_and_prepare(**{"download_config": local} | options)

    def _info(self) -> tfds.core.DatasetInfo:
        text, many = tfds.features.Text, tfds.features.Sequence
        turn = {name: text() for name in (*_TURN, *_OPTIONAL)}
        question = {name: text() for name in (*_QUESTION, *_LISTS, "evidence", "evidence_turns")}
        features = {
            "id": text(),
            "number": np.int64,
            "error": text(),
            "turns": many(turn),
            "unrelated": many(turn),
            "unrelated_id": text(),
            "questions": many(question | {"category": np.int64}),
        }
        return tfds.core.DatasetInfo(
            builder=self, features=tfds.features.FeaturesDict(features), disable_shuffling=True
        )

    def _split_generators(self, dl_manager: Any) -> dict[str, Iterator[tuple[int, Any]]]:
        numbered = list(enumerate(self._benchmark.episodes(self._request)))
        splits = {
            "test": [(n, episode) for n, episode in numbered if not episode.error],
            "broken": [(n, episode) for n, episode in numbered if episode.error],
        }
        return {name: self._generate_examples(some) for name, some in splits.items() if some}

    def _generate_examples(self, some: list[tuple[int, Episode]]) -> Iterator[tuple[int, Any]]:
        return ((number, _example(episode) | {"number": number}) for number, episode in some)


def _example(episode: Episode) -> dict[str, Any]:
    def texts(value: Any, names: Sequence[str]) -> dict[str, str]:
        return {name: whole_characters(getattr(value, name)) for name in names}

    def as_json(value: Any, names: Sequence[str]) -> dict[str, str]:
        return {name: json.dumps(getattr(value, name)) for name in names}

    def turns(some: Sequence[Turn]) -> list[dict[str, str]]:
        return [texts(turn, _TURN) | as_json(turn, _OPTIONAL) for turn in some]

    # TFDS needs TensorFlow for lists inside a list, so those are JSON.
    questions = [
        texts(question, _QUESTION)
        | as_json(question, _LISTS)
        | {
            "category": question.category,
            "evidence": json.dumps([turn.text for turn in question.evidence]),
            "evidence_turns": json.dumps(turns(question.evidence)),
        }
        for question in episode.questions
    ]
    read = {"turns": turns(episode.turns), "unrelated": turns(episode.unrelated)}
    return texts(episode, _EPISODE) | read | {"questions": questions}


def _episode(example: dict[str, Any]) -> Episode:
    """The inverse of `_example`. TFDS gives a list of records as a record of lists."""

    def records(name: str) -> list[dict[str, Any]]:
        def plain(x: Any) -> Any:
            return x.decode() if isinstance(x, bytes) else int(x)

        rows = zip(*example[name].values(), strict=True)
        return [dict(zip(example[name], map(plain, row), strict=True)) for row in rows]

    def turns(some: list[dict[str, str]]) -> list[dict[str, Any]]:
        return [turn | {name: json.loads(turn[name]) for name in _OPTIONAL} for turn in some]

    questions = [
        question
        | {name: json.loads(question[name]) for name in _LISTS}
        | {"evidence": turns(json.loads(question["evidence_turns"]))}
        for question in records("questions")
    ]
    fields = {name: example[name].decode() for name in _EPISODE} | {"questions": questions}
    return msgspec.convert(fields | {n: turns(records(n)) for n in ("turns", "unrelated")}, Episode)


def _builder(benchmark: Benchmark, request: Request, folder: Path) -> _Episodes:
    data, settings, seed, limit = request
    parts = (part for part in OF_THE_RUN if part not in ("extractor", "judge", "user", "mesh"))
    chosen = [describe(getattr(settings, part)) for part in parts]
    # TFDS reuses a folder by its name, so the name holds all that the episodes depend on.
    file = data and (str(data), sha256(data))
    inputs = digest(__version__, benchmark.name, file, chosen, seed, limit)
    plain = "".join(filter(str.isalnum, benchmark.name)).lower()

    class Named(_Episodes, skip_registration=True):  # type: ignore[call-arg]
        name = f"jaxmem_{plain}_{inputs}"

    return Named(benchmark, request, folder)


def served_episodes(benchmark: Benchmark, request: Request) -> list[Episode]:
    """`benchmark.episodes`, from the data set in the cache, which is built if it is not there."""
    folder, chatter = cache_folder() / "tfds", io.StringIO()
    with ExitStack() as stack:
        try:
            stack.enter_context(exclusively(folder, wait=3600))
        except InputError as error:
            logging.getLogger(__name__).warning("The episodes are not cached. %s", error)
            return benchmark.episodes(request)
        with redirect_stdout(chatter), redirect_stderr(chatter):
            (builder := _builder(benchmark, request, folder)).download_and_prepare()
    sources = builder.as_data_source().values()
    examples = sorted((example for some in sources for example in some), key=itemgetter("number"))
    return list(map(_episode, examples))


def dataset_builder(
    benchmark: str | Benchmark,
    folder: str | Path,
    *,
    data: str | Path | None = None,
    limit: int | None = None,
    settings: Settings | Sequence[str] = (),
    seed: int = 0,
) -> tfds.core.DatasetBuilder:
    """Makes a TFDS builder for a benchmark's episodes.

    Call `download_and_prepare()`, then `as_data_source("test")`. Text comes back as bytes.

    Args:
        benchmark: a name, `module:factory` or a `Benchmark`. Dialogue benchmarks are refused.
        folder: the TFDS data directory.
        data: the benchmark's file. Without it, the file is downloaded.
        limit: keep only this many episodes, from the start.
        settings: `KEY=VALUE` strings change the benchmark's defaults; a `Settings` replaces them.
        seed: seeds a benchmark that generates or shuffles its episodes.

    Returns:
        A builder with one example for each episode, in the split `test`. Unreadable episodes are in
            the split `broken`.
    """
    found = find_benchmark(benchmark)
    require(not found.converses, f"{found.name} is played, and has no fixed turns to store.")
    request = found.request(data, settings_for(found, settings), seed, limit)
    return _builder(found, request, Path(folder).expanduser())
