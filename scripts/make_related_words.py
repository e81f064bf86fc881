"""Makes the bundled table of related words, from the default model's token embeddings.

    python scripts/make_related_words.py

A stem's vector is the mean of the whitened embeddings of the whole-word tokens that have it.
"""

import json
import re
from collections import defaultdict

import numpy as np

import jaxmem
from jaxmem.data.arrays import save_arrays
from jaxmem.data.bundled import RELATED_WORDS
from jaxmem.data.hub import DEFAULT_MODEL
from jaxmem.data.terms import terms

NEIGHBOURS, DAMPING = 32, 0.1


def unit(x: np.ndarray) -> np.ndarray:
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def whitened(x: np.ndarray) -> np.ndarray:
    x = x - x.mean(0)
    variances, axes = np.linalg.eigh(x.T @ x / len(x))
    return x @ (axes / np.sqrt(variances + DAMPING * variances.mean()))


def main() -> None:
    tokenizer, tokens = jaxmem.load_tokenizer(DEFAULT_MODEL), defaultdict(list)
    rows = unit(whitened(np.asarray(jaxmem.load_model(DEFAULT_MODEL, "float32").embedding[...])))
    for token in range(len(rows)):
        if re.fullmatch(" [a-z]{3,}", word := tokenizer.decode([token])):
            for stem in terms(word):
                tokens[stem].append(token)
    vectors = unit(np.stack([rows[some].mean(0) for some in tokens.values()]))
    cosines = vectors @ vectors.T
    np.fill_diagonal(cosines, 0)
    nearest = np.argpartition(-cosines, NEIGHBOURS)[:, :NEIGHBOURS]
    percent = (100 * np.take_along_axis(cosines, nearest, 1)).round()
    arrays = {"nearest": nearest.astype(np.uint16), "percent": percent.astype(np.uint8)}
    save_arrays(RELATED_WORDS, arrays, {"format": "1", "stems": json.dumps(list(tokens))})


if __name__ == "__main__":
    main()
