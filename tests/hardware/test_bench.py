import json
from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest

import jaxmem
from jaxmem.cli.main import main
from jaxmem.data.progress import silent
from jaxmem.hardware.bench import _kernel_rows
from jaxmem.hardware.ceilings import Ceilings
from jaxmem.hardware.shapes import SHAPES
from jaxmem.hardware.timing import Case, compiled, measure
from jaxmem.models.decoder import random_model
from jaxmem_kernels.choice import Problem, chosen


@pytest.mark.parametrize(
    ("name", "billions"),
    [("smollm2-135m", 0.135), ("smollm2-360m", 0.362), ("qwen3-4b", 4.022), ("qwen3-8b", 8.191)],
)
def test_a_shape_has_the_published_size(name, billions):
    model = jax.eval_shape(lambda: random_model(SHAPES[name], jax.random.key(0)))
    assert round(sum(x.size for x in jax.tree.leaves(model)) / 1e9, 3) == billions


@pytest.mark.parametrize("error", [1.0, float("nan")])
def test_a_wrong_result_is_not_timed(error):
    case = Case("wrong", lambda x: -x, {"x": jnp.ones(2)}, lambda _: error, 0.1, flops=1, bytes=1)
    row = measure(case, "xla", 1)
    assert row["seconds"] is None and Ceilings(1, 1).against(row)["share_of_ceiling"] is None
    json.dumps(row, allow_nan=False)


def test_a_case_is_set_against_the_ceiling_that_limits_it():
    against = Ceilings(flops_per_second=100, bytes_per_second=10).against
    rows = [against({"flops": flops, "bytes": 20, "seconds": 8}) for flops in (100, 400)]
    assert [(r["bound"], r["share_of_ceiling"]) for r in rows] == [
        ("bandwidth", 0.25),
        ("compute", 0.5),
    ]


@pytest.mark.parametrize(
    ("xla", "forward", "backward", "winner"),
    [
        (1, 0.5, 1, "gpu:64"),
        (1, 0.99, 1, "xla"),
        (1, None, 1, "xla"),
        (1, 0.5, None, "xla"),
        (1, 0.5, 2, "xla"),
        (None, 0.5, 1, "xla"),
    ],
)
def test_a_kernel_has_to_be_right_and_clearly_faster_with_its_gradient(
    xla, forward, backward, winner, monkeypatch, fresh_cache
):
    projection = Problem("projection", "prefill", 8, 8, 2, "bfloat16")
    update = projection._replace(operation="update", dtype="float32")
    times = iter([xla, forward, 1, backward])
    fakes = {
        "kernel_cases": lambda *_: [(p, Case("", *[None] * 6)) for p in (projection, update)],
        "candidates": lambda: ["xla", "gpu:64"],
        "measure": lambda _, name, __: {"implementation": name, "seconds": next(times)},
    }
    for name, fake in fakes.items():
        monkeypatch.setitem(_kernel_rows.__globals__, name, fake)
    list(_kernel_rows(None, jaxmem.Settings(), None, 1, True, silent))
    assert chosen(projection) == winner


def test_what_does_not_compile_is_a_row_with_its_cause():
    case = Case("broken", lambda x: x @ x, {"x": jnp.ones((2, 3))}, None, 0.1, flops=1, bytes=1)
    row = measure(case, "xla", 1)
    assert row["seconds"] is None and "contracting dimensions" in row["failure"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"shape": "qwen3-4"}, "qwen3-4b"),
        ({"implementation": "tpu:1"}, "for this device"),
        ({"suite": "decode", "tune": True}, "can tune"),
        ({"repeats": 0}, "1 or more"),
        ({"plot": "docs"}, "must end in .png"),
        ({"plot": f"{__file__}/roofline.png"}, "Cannot write"),
    ],
)
def test_a_mistake_is_named_before_any_work(options, cause):
    with pytest.raises(jaxmem.InputError, match=cause):
        jaxmem.bench(**options)


@pytest.mark.slow
def test_every_case_is_checked_timed_and_drawn(tmp_path, fresh_cache, capsys):
    plot = tmp_path / "roofline.png"
    main(["bench", "--shape", "tiny", "--json", "--tune", "--repeats", "2", "--plot", str(plot)])
    rows = list(map(json.loads, capsys.readouterr().out.splitlines()))
    kinds = {row["case"].split()[0] for row in rows}
    of_kernels = {"projection", "update", "read", "delta", "state"}
    assert kinds == of_kernels | {"write", "prefill", "decode", "rollout"}
    assert all(row["fastest"] <= row["seconds"] <= row["slowest"] and row["device"] for row in rows)
    assert plot.read_bytes().startswith(b"\x89PNG")
    assert len(json.loads((fresh_cache / "kernels.json").read_text())["fastest"]) == 17


@pytest.mark.peers
def test_peft_does_the_same_work_and_gets_the_same_results():
    from experiments import peft_baseline as baseline

    model, tokenizer, peer = baseline.both_sides("tiny", "float32")
    [write, _] = baseline.matches("write", model, tokenizer, peer)
    [episodes] = baseline.matches("rollout", model, tokenizer, peer)
    decode = next(baseline.matches("decode", model, tokenizer, peer))

    def differences(match):
        ours = compiled(match.case)[0]()
        found = [match.differences(ours, run(ours)) for run in match.peers.values()]
        return ours, {kind: max(one[kind] for one in found) for kind in found[0]}

    tokens, found = differences(decode)
    assert found["token_gap"] < 1e-4
    (memory, _), found = differences(write)
    assert found["b_error"] < 1e-3 and all(b.any() for _, b in memory.fast_weights.values())
    (_, trajectory), found = differences(episodes)
    assert found["token_gap"] < 1e-4 and found["b_error"] < 1e-3
    assert set(trajectory.steps.write.rows.any(1).tolist()) == {True, False}  # some write nothing

    # A peer under another Δ, or with one epoch fewer, is found out.
    assert decode.differences(tokens, decode.peers["generate"](tokens))["token_gap"] > 0.1
    peer.rule = replace(peer.rule, epochs=4)
    with pytest.raises(SystemExit, match="gives another result"):
        baseline.race(write, baseline.LIMITS["float32"], 1)
