import json
import math
from dataclasses import dataclass, field
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

from jaxmem.hardware.shapes import SHAPES
from jaxmem.models.attention import KV, attend, make_layout
from jaxmem_kernels import (
    choice,
    gated_delta_rule,
    low_rank,
    low_rank_projection,
    low_rank_update,
    nearest_keys,
    using,
)
from jaxmem_kernels.choice import Problem, chosen, remember
from jaxmem_kernels.tpu import Tpu

X, W, A, B = (jnp.ones(shape) for shape in ((3, 8), (8, 5), (8, 2), (2, 5)))
LONG, CONFIG = jnp.ones((1, 1, 1024, 16), "bfloat16"), SHAPES["tiny"]
PROBLEM = Problem("projection", "decode", 8, 5, 2, "float32")


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXMEM_CACHE", str(tmp_path))
    return tmp_path / "kernels.json"


def uses_a_kernel(x):
    traced = jax.make_jaxpr(lambda x: low_rank_projection(x, W, A, B))(x)
    return "pallas_call" in str(traced)


def test_auto_uses_a_kernel_only_where_it_was_measured_fastest(monkeypatch):
    monkeypatch.setattr(choice, "candidates", lambda _: ["xla"])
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
    remember({PROBLEM: "xla"})
    project = jax.jit(low_rank_projection)
    assert "pallas_call" not in str(project.trace(X, W, A, B).jaxpr)
    with using("tpu"):
        assert "pallas_call" in str(project.trace(X, W, A, B).jaxpr)


@pytest.fixture
def offered(monkeypatch):
    """Candidates that stand in for an accelerator's, each with its seconds and its error."""

    @dataclass(eq=False)
    class Offered:
        error: float = 0.0
        calls: int = 0

        def project(self, x, w, a, b, members):
            self.calls += 1
            xa = x @ a
            if members:
                xa *= members.own(*jnp.indices(xa.shape[1:]))
            return xa @ b * (1 + self.error) + x @ w

    def offer(xla, **kernels):
        made = {name: Offered(error) for name, (_, error) in kernels.items()}
        seconds = {"xla": xla} | {name: time for name, (time, _) in kernels.items()}
        monkeypatch.setattr(choice, "candidates", lambda _: list(seconds))
        for module in (choice, low_rank):
            monkeypatch.setattr(module, "kernels_for", made.get)
        measure = choice.measure
        monkeypatch.setattr(
            choice,
            "measure",
            lambda *x: {n: seconds[n] if t < math.inf else t for n, t in measure(*x).items()},
        )
        return made

    return offer


def test_auto_checks_and_times_at_first_use_inside_a_trace_and_remembers(offered, table, caplog):
    made = offered(1.0, wrong=(0.1, 0.01), broken=(0.1, None), slow=(0.9, 0), quick=(0.5, 0))
    project = jax.jit(jax.vmap(low_rank_projection, (None, None, None, 0)))
    assert (project(X, W, A, jnp.stack([B, 2 * B]))[:, 0, 0] == jnp.array([24, 40])).all()
    assert list(json.loads(table.read_text())["fastest"].values()) == ["quick"]
    assert "wrong does not give XLA's result" in caplog.text and "broken failed" in caplog.text
    before = {name: kernel.calls for name, kernel in made.items()}
    low_rank_projection(X[:2], W, A, B)
    assert [name for name, kernel in made.items() if kernel.calls > before[name]] == ["quick"]


def test_auto_measures_once_where_it_cannot_write(offered, table, monkeypatch):
    made = offered(1.0, slow=(2.0, 0))
    table.touch()
    monkeypatch.setenv("JAXMEM_CACHE", str(table))
    low_rank_projection(X, W, A, B)
    before = made["slow"].calls
    low_rank_projection(X[:2], W, A, B)
    assert made["slow"].calls == before > 0


def test_several_processes_let_no_timing_decide(offered, monkeypatch):
    made = offered(1.0, quick=(0.5, 0))
    remember({PROBLEM: "quick"})
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    low_rank_projection(X, W, A, B)
    assert made["quick"].calls == 0


def test_a_card_with_no_kernel_is_told_so(monkeypatch, caplog):
    card = SimpleNamespace(platform="gpu", compute_capability="8.0", device_kind="NVIDIA A100")
    monkeypatch.setattr(jax, "local_devices", lambda: [card])
    assert choice.candidates() == ["xla"] and "NVIDIA A100, XLA runs" in caplog.text
    assert choice.candidates("attention") == ["xla", "cudnn"]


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


@pytest.mark.parametrize(
    "call",
    [
        lambda: low_rank_projection(jnp.ones((20, 8)), W.astype("bfloat16"), A, B),
        lambda: low_rank_update(B, X, A, X @ W, 0.1),
        lambda: nearest_keys(X, W.T, X @ W, 2),
        lambda: gated_delta_rule(*jnp.ones((3, 5, 2, 8))),
        lambda: attend(
            LONG.astype("float32"),
            KV(LONG, LONG),
            None,
            make_layout(CONFIG, LONG[0, ..., 0] > 0, 0, 1024),
        ),
    ],
    ids=["projection", "update", "nearest", "delta", "attention"],
)
@pytest.mark.slow
def test_each_operations_trial_passes_a_right_kernel(call, monkeypatch, table, caplog):
    monkeypatch.setattr(choice, "candidates", lambda _: ["xla", Tpu(interpret=True)])
    monkeypatch.setattr(choice, "fastest", lambda s: "xla" if max(s.values()) < math.inf else "tpu")
    jax.eval_shape(call)
    assert list(json.loads(table.read_text())["fastest"].values()) == ["xla"] and not caplog.text
