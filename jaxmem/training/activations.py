"""A frozen model's activations on some texts, which are computed once and kept on the disk."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np

from jaxmem import __version__
from jaxmem.data.arrays import load_arrays, save_arrays
from jaxmem.data.cache import cache_folder
from jaxmem.data.files import digest
from jaxmem.data.progress import Report
from jaxmem.errors import InputError

CHUNK = 128  # texts in a file
Text = TypeVar("Text")
Table = dict[str, np.ndarray]


def cached_activations(
    compute: Callable[[Sequence[Text]], Table], texts: Sequence[Text], about: Any, report: Report
) -> Table:
    """The rows that `compute` gives for each chunk of texts, end to end.

    `about` is all else that they depend on, such as the model's fingerprint, as JSON values.
    """

    def of_chunk(first: int) -> Table:
        report("caching activations", first, len(texts))
        chunk = texts[first : first + CHUNK]
        path = cache_folder() / "activations" / f"{digest(__version__, about, chunk)}.safetensors"
        with suppress(InputError):  # it is not there, or it is damaged
            return load_arrays(path)[0]
        save_arrays(path, table := compute(chunk), private=True)
        return table

    tables = [of_chunk(first) for first in range(0, len(texts), CHUNK)]
    return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}
