import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from scipy.special import log_softmax

import jaxmem
from jaxmem.cli.main import main
from jaxmem.models.export import export_model
from jaxmem.probes.heads import choose_heads, joint_scores, without_heads
from jaxmem.sampling.decode import prefill
from tests.helpers import assert_close

REFERENCES = Path(__file__).parents[1] / "references"
IDS = np.random.default_rng(0).integers(96, size=(1, 40))
TEXT = "The ferry to Hiddensee leaves at nine, and the last one comes back at six."


def masked(base, removed, folder):
    """The whole model, with nothing reading those heads' outputs."""
    tensors = load_file(path := shutil.copytree(base, folder) / "model.safetensors")
    for layer, head in removed:
        [name] = (name for name in tensors if f"layers.{layer}.linear_attn.out_proj" in name)
        tensors[name][:, 6 * head : 6 * (head + 1)] = 0
    save_file(tensors, path)
    return jaxmem.load_model(folder, "float32")


@pytest.mark.parametrize("family", ["qwen3_5", pytest.param("qwen3_next", marks=pytest.mark.slow)])
def test_a_sliced_model_equals_the_masked_one_and_has_a_smaller_state(family, tmp_path):
    # Layer 0 loses a key head with both of its value heads, and layer 1 half of a pair.
    base, removed = REFERENCES / family, [(0, 0), (0, 1), (0, 3), (1, 1)]
    whole = jaxmem.load_model(base, "float32", scan_layers=True)
    export_model(without_heads(without_heads(whole, removed[1:]), removed[:1]), base, tmp_path)
    sliced = jaxmem.load_model(tmp_path, "float32")
    expected = jaxmem.logits(masked(base, removed, tmp_path / "masked"), IDS)
    assert_close(jaxmem.logits(sliced, IDS), expected)

    net = sliced.config.delta_net
    assert net.key_heads == ((0,), (0, 1, 1), (), (0, 0, 1, 1))
    runs = jax.eval_shape(prefill, sliced, jaxmem.Tokens.of([1])).runs
    assert sum(4 * x.size for n in (0, 1, 3) for x in runs[n]) == net.state_bytes
    saved = 4 * (8 * 6 + 3 * 6) + 3 * 2 * 8  # four value heads and a key head, with 3 inputs each
    assert whole.config.delta_net.state_bytes - net.state_bytes == 4 * saved


def test_the_score_is_the_papers():
    scores = joint_scores(np.array([8.0, 2]), np.array([1.0, 4]), most=8, alpha=0.25)
    assert scores.tolist() == [0.25 + 0.75 / 4, 0.25 / 4 + 0.75]


def test_a_layer_keeps_a_head_and_the_next_in_order_goes_instead():
    heads = [(layer, head) for layer in range(2) for head in range(3)]
    assert choose_heads(heads, 0.5, per_layer=False) == [(0, 0), (0, 1), (1, 0)]
    assert choose_heads(heads[::-1], 0.34, per_layer=True) == [(0, 2), (1, 2)]
    for fraction in (0.01, 0.9):
        with pytest.raises(jaxmem.InputError, match="at least one, and at most 4"):
            choose_heads(heads, fraction, per_layer=False)


@pytest.fixture(scope="module")
def probed(hybrid, tmp_path_factory):
    (text := tmp_path_factory.mktemp("probe") / "text.txt").write_text(TEXT)
    jaxmem.probe(text, text.parent, model=hybrid, settings=jaxmem.Probing(times=(2, 5, 40)))
    return text.parent


@pytest.mark.slow
def test_the_command_saves_one_selection_and_measures_all(hybrid, probed, tokenizer, tmp_path):
    places = ["--model", hybrid, "--probe", probed, "--out", out := tmp_path / "out"]
    main(["prune", *map(str, places), "--fraction", "0.25", "--select", "low", "--set", "alpha=0"])
    result = json.loads((out / "prune.json").read_text())
    heads = json.loads((probed / "probe.json").read_text())["heads"]
    by_norm = [[h["layer"], h["head"]] for h in sorted(heads, key=lambda h: sum(h["nuclear_norm"]))]
    high, low, _ = result["after"].values()
    assert (low["removed"], high["removed"]) == (sorted(by_norm[:3]), sorted(by_norm[-3:]))
    assert all(row["heads"] == 9 and row["speedup"] > 0 for row in result["after"].values())

    ids = np.array([tokenizer.encode(TEXT)])
    for row, model in (
        (result["before"], jaxmem.load_model(hybrid)),
        (low, jaxmem.load_model(out)),
        (high, masked(hybrid, high["removed"], tmp_path / "masked")),
    ):
        log_probs = log_softmax(np.asarray(jaxmem.logits(model, ids), float)[0, :-1], -1)
        loss = -np.take_along_axis(log_probs, ids.T[1:], 1).mean()
        assert row["perplexity"] == pytest.approx(np.exp(loss), 1e-4)


@pytest.mark.slow
def test_a_checkpoint_stays_bfloat16_and_keeps_no_file_of_an_earlier_one(
    hybrid, tmp_path, monkeypatch
):
    monkeypatch.setattr("jaxmem.probes.costs.decoding_speed", lambda *_: {})
    monkeypatch.setattr("jaxmem.probes.costs.perplexity", lambda *_: 1.0)
    export_model(jaxmem.load_model(hybrid, "bfloat16"), hybrid, base := tmp_path / "base")
    (text := tmp_path / "text.txt").write_text(TEXT)
    jaxmem.probe(text, tmp_path / "probe", model=base, settings=jaxmem.Probing(times=(2, 5, 40)))
    (out := tmp_path / "out").mkdir()
    for name in ("prune.json", "chat_template.jinja", "my_config.json"):
        (out / name).write_text("{}")
    jaxmem.prune(base, tmp_path / "probe", out, fraction=0.25)
    assert (out / "model.safetensors").stat().st_size < (base / "model.safetensors").stat().st_size
    assert (out / "my_config.json").exists()
    assert jaxmem.load_tokenizer(out).chat_template == jaxmem.load_tokenizer(base).chat_template


def test_mistakes_are_named_and_nothing_is_overwritten(hybrid, probed, tmp_path):
    usual = {"model": hybrid, "probe": probed, "out": tmp_path / "out", "fraction": 0.25}
    for changes, cause in [
        ({"out": hybrid}, "the model itself"),
        ({"out": probed}, "not empty"),
        ({"probe": tmp_path}, "holds no probe.json"),
        ({"model": REFERENCES / "qwen3_5"}, "other weights"),
        ({"fraction": 38.9}, "below 1"),
        ({"select": "hi"}, "high"),
        ({"texts": tmp_path / "gone.txt"}, "Cannot read"),
    ]:
        with pytest.raises(jaxmem.InputError, match=cause):
            jaxmem.prune(**usual | changes)
    assert not usual["out"].exists()
