import jax
import numpy as np
import pytest

import jaxmem
from jaxmem.models.fast_weights import Site
from jaxmem.sampling import stream
from jaxmem.sampling.sampler import Sampler
from jaxmem.sampling.stream import DecodeBatch, DecodeRequest, finished_rows
from tests.helpers import random_delta


def test_rows_that_come_and_go_get_the_likeliest_tokens_under_their_own_delta(model, monkeypatch):
    monkeypatch.setattr(stream, "_CHUNK", 128)
    rng = np.random.default_rng(0)
    deltas = [{}, random_delta(model, 1), random_delta(model, 2, [Site(1, "v")], rank=5)]
    requests = [
        DecodeRequest(
            [7, 8, 9, *rng.integers(3, 500, length).tolist()], deltas[n % 3], count, prefix=3
        )
        for n, (length, count) in enumerate([(5, 3), (135, 12), (9, 1), (10, 6), (12, 9), (8, 4)])
    ]
    for request, row in zip(requests, finished_rows(model, requests, 3), strict=True):
        ids = np.array([[*request.prompt, *row.tokens, *[0] * (160 - row.length)]])
        likeliest = jaxmem.logits(model, ids, request.fast_weights)[0].argmax(-1)
        assert row.tokens == likeliest[len(request.prompt) - 1 : row.length - 1].tolist()
        assert (len(row.tokens), row.finish) == (request.max_tokens, "length")


def test_rows_share_one_delta_and_the_cache_follows_them(model, monkeypatch):
    shapes, layer, delta = [], stream._layer, random_delta(model, 1)

    def recorded(config, params, index, hidden, cache, changes, *layout):
        shapes.extend([(cache.keys.shape[::2], changes["v"].a.ndim)] if "v" in changes else [])
        return layer(config, params, index, hidden, cache, changes, *layout)

    batch = DecodeBatch(model)
    rows = [batch.add(DecodeRequest([5] * 120, delta, count)) for count in (2, 2, 3, 80)]
    monkeypatch.setattr(stream, "_layer", recorded)
    while batch.step():
        pass
    assert list(dict.fromkeys(shapes)) == [
        ((4, 192), 2),
        ((2, 192), 2),
        ((1, 192), 2),
        ((1, 256), 2),
    ]
    assert rows[3].tokens == next(finished_rows(model, [rows[3].request], 1)).tokens


@pytest.mark.parametrize("sampler", [Sampler(0.7), Sampler(1.3, 4), Sampler(1.0, 6, 0.6)])
def test_a_draw_is_the_samplers(sampler):
    logits = np.random.default_rng(0).normal(size=12).astype(np.float32)
    for step in range(30):
        expected, _ = sampler.draw(jax.random.fold_in(jax.random.key(3), step), logits)
        settings = sampler.temperature, sampler.top_p, sampler.top_k, sampler.top_p < 1
        assert stream._sample(logits, 3, step, *settings) == expected
