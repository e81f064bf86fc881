"""Examples as a TFDS data set on disk, and a grain iterator over it whose place can be saved."""

import contextlib
import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import grain
import tensorflow_datasets as tfds

from jaxmem.data.episodes import Episode
from jaxmem.data.examples import (
    Example,
)
from jaxmem.training.splits import Splits


class Examples(tfds.core.GeneratorBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
    """Lists of text records, as `array_record` files: those need no TensorFlow."""

    VERSION = tfds.core.Version("1.0.0")

    def __init__(self, splits: Splits, folder: Path) -> None:
        self._splits = splits
        super().__init__(data_dir=folder, file_format="array_record")

    def _info(self) -> tfds.core.DatasetInfo:
        features = {
            name: tfds.features.Sequence({key: tfds.features.Text() for key in records[0]})
            for name, records in self._splits["train"][0].items()
        }
        return tfds.core.DatasetInfo(
            builder=self, features=tfds.features.FeaturesDict(features), disable_shuffling=True
        )

    def _split_generators(self, dl_manager: Any) -> dict[str, Iterator[tuple[int, Example]]]:
        return {name: self._generate_examples(name) for name in self._splits}

    def _generate_examples(self, split: str) -> Iterator[tuple[int, Example]]:
        return enumerate(self._splits[split])


def _decoded(stored: dict[str, dict[str, Sequence[bytes]]]) -> Example:
    """TFDS gives a list of records as a record of lists, and text as bytes."""
    return {
        name: [
            {key: text.decode() for key, text in zip(columns, row, strict=True)}
            for row in zip(*columns.values(), strict=True)
        ]
        for name, columns in stored.items()
    }


def prepare_datasets(splits: Splits, folder: Path) -> dict[str, grain.MapDataset]:
    """Builds the data set in `folder`, unless it is already there."""
    if isinstance(splits["train"][0], Episode):  # it may hold a tool, which no file can
        return {name: grain.MapDataset.source(split) for name, split in splits.items()}
    builder, chatter = Examples(splits, folder), io.StringIO()
    with contextlib.redirect_stdout(chatter), contextlib.redirect_stderr(chatter):
        builder.download_and_prepare(
            download_config=tfds.download.DownloadConfig(try_download_gcs=False)
        )
    return {
        name: grain.MapDataset.source(builder.as_data_source(name)).map(_decoded) for name in splits
    }


def batches(dataset: grain.MapDataset, size: int, seed: int) -> grain.DatasetIterator:
    """Endless lists of examples, shuffled anew for each epoch."""
    in_turn = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    examples = dataset.shuffle(seed).repeat().to_iter_dataset(in_turn)
    return iter(examples.batch(size, batch_fn=list))
