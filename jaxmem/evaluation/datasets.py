"""Each benchmark's episodes as a TFDS data set, which needs no TensorFlow."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds

from jaxmem.data.episodes import Episode
from jaxmem.errors import require
from jaxmem.evaluation.benchmarks import Benchmark, Request, find_benchmark
from jaxmem.evaluation.experiment import settings_for
from jaxmem.host.files import digest, sha256
from jaxmem.rollout.agents import OF_THE_RUN, Settings
from jaxmem.settings import describe
from jaxmem.text.tokenizer import whole_characters

_TURN = ("text", "speaker", "time")
_QUESTION = ("id", "text", "preface", "answer")
_LISTS = ("aliases", "groups", "rubrics")


class _Episodes(tfds.core.GeneratorBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
    """An example for each episode, in the one split `test`."""

    VERSION = tfds.core.Version("1.0.0")

    def __init__(self, benchmark: Benchmark, request: Request, folder: Path) -> None:
        self._benchmark, self._request = benchmark, request
        super().__init__(data_dir=folder, file_format="array_record")

    def download_and_prepare(self, **options: Any) -> None:
        local = tfds.download.DownloadConfig(try_download_gcs=False)
        super().download_and_prepare(**{"download_config": local} | options)

    def _info(self) -> tfds.core.DatasetInfo:
        text, many = tfds.features.Text, tfds.features.Sequence
        turn = {name: text() for name in (*_TURN, "pair")}
        question = {name: text() for name in (*_QUESTION, *_LISTS, "evidence")}
        features = {
            "id": text(),
            "turns": many(turn),
            "questions": many(question | {"category": np.int64}),
        }
        return tfds.core.DatasetInfo(
            builder=self, features=tfds.features.FeaturesDict(features), disable_shuffling=True
        )

    def _split_generators(self, dl_manager: Any) -> dict[str, Iterator[tuple[int, Any]]]:
        return {"test": self._generate_examples()}

    def _generate_examples(self) -> Iterator[tuple[int, Any]]:
        episodes = self._benchmark.episodes(self._request)
        return enumerate(_example(episode) for episode in episodes if not episode.error)


def _example(episode: Episode) -> dict[str, Any]:
    def texts(value: Any, names: Sequence[str]) -> dict[str, str]:
        return {name: whole_characters(getattr(value, name)) for name in names}

    # TFDS needs TensorFlow for lists inside a list, so those are JSON.
    questions = [
        texts(question, _QUESTION)
        | {name: json.dumps(getattr(question, name)) for name in _LISTS}
        | {
            "category": question.category,
            "evidence": json.dumps([t.text for t in question.evidence]),
        }
        for question in episode.questions
    ]
    turns = [texts(turn, _TURN) | {"pair": json.dumps(turn.pair)} for turn in episode.turns]
    return {"id": episode.id, "turns": turns, "questions": questions}


def dataset_builder(
    benchmark: str | Benchmark,
    folder: str | Path,
    *,
    data: str | Path | None = None,
    limit: int | None = None,
    settings: Settings | Sequence[str] = (),
    seed: int = 0,
) -> tfds.core.DatasetBuilder:
    """Call `download_and_prepare()`, then `as_data_source("test")`. Text comes back as bytes."""
    found = find_benchmark(benchmark)
    require(not found.converses, f"{found.name} is played, and has no fixed turns to store.")
    request = found.request(data, settings_for(found, settings), seed, limit)
    chosen = [describe(getattr(request.settings, part)) for part in OF_THE_RUN]
    # TFDS reuses a folder by its name, so the name holds all that the episodes depend on.
    inputs = digest(found.name, request.data and sha256(request.data), chosen, seed, limit)
    plain = "".join(filter(str.isalnum, found.name)).lower()

    class Named(_Episodes, skip_registration=True):  # type: ignore[call-arg]
        name = f"jaxmem_{plain}_{inputs}"

    return Named(found, request, Path(folder).expanduser())
