import json
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import pytest

from jaxmem_kernels import choice, low_rank_projection, low_rank_update, using
from jaxmem_kernels.choice import Problem, chosen, remember

X, W, A, B = (jnp.ones(shape) for shape in ((3, 8), (8, 5), (8, 2), (2, 5)))
PROBLEM = Problem("projection", "decode", 8, 5, 2, "float32")


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXMEM_CACHE", str(tmp_path))
    return tmp_path / "kernels.json"


def uses_a_kernel(x):
    traced = jax.make_jaxpr(lambda x: low_rank_projection(x, W, A, B))(x)
    return "pallas_call" in str(traced)


def test_auto_uses_a_kernel_only_where_it_was_measured_fastest(monkeypatch):
    assert not uses_a_kernel(X)
    remember({PROBLEM: "tpu:256"})
    remember({PROBLEM._replace(rank=9): "xla"})
    assert uses_a_kernel(X) and not uses_a_kernel(jnp.ones((99, 8)))
    with using("xla"):
        assert not uses_a_kernel(X)
    monkeypatch.setattr(jax, "__version__", "another")
    assert not uses_a_kernel(X)


def test_a_measurement_serves_the_few_more_slots_of_a_fit():
    remember({PROBLEM._replace(rank=1536): "tpu"})
    assert [chosen(PROBLEM._replace(rank=rank)) for rank in (1632, 6)] == ["tpu", "xla"]


@pytest.mark.parametrize("text", ["", "[1]", '{"format": 1, "fastest": 3}', '{"format": 2}'])
def test_a_damaged_table_is_no_measurement(table, text):
    table.write_text(text)
    assert chosen(PROBLEM) == "xla"
    remember({PROBLEM: "tpu"})
    assert chosen(PROBLEM) == "tpu" and json.loads(table.read_text())["format"] == 1


def test_using_reaches_a_function_that_was_already_traced():
    project = jax.jit(low_rank_projection)
    assert "pallas_call" not in str(project.trace(X, W, A, B).jaxpr)
    with using("tpu"):
        assert "pallas_call" in str(project.trace(X, W, A, B).jaxpr)


def test_short_episodes_share_one_reading_of_w():
    @dataclass(eq=False)
    class Recorder:
        shapes: list = field(default_factory=list)

        def project(self, x, w, a, b, members):
            self.shapes = [z.shape for z in (x, w, a, b)]
            return x @ w

    recorder, project = Recorder(), jax.vmap(low_rank_projection, (0, None, None, 0))
    with using(recorder):
        project(jnp.ones((6, 3, 8)), W, A, jnp.ones((6, 2, 5)))
    assert recorder.shapes == [(1, 18, 8), (1, 8, 5), (1, 8, 12), (1, 12, 5)]


def test_a_cpu_is_offered_no_interpreter():
    assert jax.default_backend() != "cpu" or choice.candidates() == ["xla"]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: low_rank_projection(X, W, A, B.T), "do not fit together"),
        (lambda: low_rank_projection(X, W, A, B[None]), "use vmap"),
        (lambda: low_rank_update(B, X, A, X, 0.1), r"g \(3, 8\)"),
        (lambda: low_rank_projection(X, W, A, B, implementation="tpu:7"), "tpu:256"),
        (lambda: low_rank_update(B, X, A, X @ W, jnp.ones((2, 1))), "must be a scalar"),
        (lambda: low_rank_projection(X.astype(int), W, A, B), "floating point"),
        (lambda: using("triton"), "auto, xla, tpu, gpu"),
        (lambda: low_rank_projection(X.astype("e"), W, A, B, implementation="tpu"), "not float16"),
    ],
)
def test_a_mistake_is_named(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()
