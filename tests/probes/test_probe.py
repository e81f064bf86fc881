import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy.stats import spearmanr

import jaxmem
from jaxmem.cli.main import main
from jaxmem.memory.factorisations import singular_values
from jaxmem.models.forward import forward
from jaxmem.probes import windows as reader
from jaxmem.probes.spectra import effective_rank, nuclear_norm, state_spectra
from jaxmem.probes.tally import SpectrumSums, strata, summarise
from jaxmem.tokens import Tokens
from jaxmem_kernels import delta_states
from tests.helpers import assert_close, dense

TIMES = (2, 5, 40)
SETTINGS = jaxmem.Probing(times=TIMES)
TEXT = " ".join(f"On day {n} Zoë walked {n * 7 % 23} miles.\n" for n in range(9))


def test_a_planted_spectrum_is_resolved_at_the_threshold():
    """Orthonormal keys, each written twice, so that the state's spectrum is that of the values."""
    rng = np.random.default_rng(0)
    keys, right = (np.linalg.qr(rng.normal(size=(128, 128)))[0] for _ in range(2))
    spectrum = np.r_[np.geomspace(1, 1.05e-4, 40), np.geomspace(0.95e-4, 1e-8, 88)]
    values = np.r_[rng.normal(size=(128, 128)) / 128, spectrum[:, None] * right]
    operands = (x[:, None].astype(np.float32) for x in (np.r_[keys, keys], values))
    states = delta_states(*operands, times=[7, 256])
    found = np.asarray(singular_values(states[:, 0]))
    assert effective_rank(found).tolist() == [7, 40]
    np.testing.assert_allclose(found[1], spectrum, rtol=1e-5, atol=1e-6)
    assert nuclear_norm(found)[1] == pytest.approx(spectrum.sum(), 1e-5)


def test_a_models_spectra_are_those_of_its_cache(hybrid):
    model, ids = jaxmem.load_model(hybrid, "float32", scan_layers=False), np.arange(40) * 7
    spectra = state_spectra(model, ids, TIMES)
    rows = Tokens.batch([ids[:time] for time in TIMES])
    runs = jax.jit(forward)(model, rows, {}).cache.runs
    states = np.concatenate([runs[layer].state for layer in (0, 1, 3)], 1).astype(float)
    assert_close(spectra, np.linalg.svd(states, compute_uv=False), 1e-5)
    assert effective_rank(spectra).max(1).tolist() == [2, 5, 6]  # min(t, d)


def test_consistency_is_spearmans_correlation_and_a_cosine():
    a, b, c = np.random.default_rng(0).integers(1, 6, (3, 2, 2, 9)).astype(float)
    c[:, 1] = np.nan  # a short window
    tally = SpectrumSums.empty(2, 9).add(a).close_file().add(b).add(c).close_file()
    result = summarise(tally, [4, 8], [(0, n) for n in range(9)])
    found = result["consistency"]

    assert result["windows"] == [3, 2]
    assert result["heads"][3]["rank"] == pytest.approx(np.nanmean([a, b, c], 0)[0, :, 3], 1e-5)
    over_time = np.mean([spearmanr(*x[0])[0] for x in (a, b)])
    assert found["over_time"]["rank_spearman"][0][1] == pytest.approx(over_time, abs=1e-5)
    between = spearmanr(a[0, 0], (b + c)[0, 0])[0]
    assert found["across_files"]["rank_spearman"][0] == pytest.approx(between, abs=1e-5)
    cosine = b[1, 0] @ c[1, 0] / np.linalg.norm(b[1, 0]) / np.linalg.norm(c[1, 0])
    assert found["across_windows"]["norm_cosine"] == [pytest.approx(cosine, abs=1e-5), None]


def test_strata_are_found_and_an_even_spread_is_told_from_them():
    assert strata(np.array([2.0, 30, 2, 30, 30])) == pytest.approx((16, 1))
    assert strata(np.arange(100.0))[1] == pytest.approx(0.75, abs=1e-3)
    assert np.isnan(strata(np.ones(4))).all()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "windows-1252"])
def test_a_file_streams_as_the_tokens_of_its_whole_text(tokenizer, tmp_path, monkeypatch, encoding):
    monkeypatch.setattr(reader, "_CHARACTERS", 16)
    (path := tmp_path / "a.txt").write_text(f"\n{TEXT}\n\n", encoding, newline="\r\n")
    found = list(reader.windows(path, tokenizer, 40))
    assert {len(ids) for ids in found[:-1]} == {40}
    assert np.concatenate(found).tolist() == tokenizer.encode(TEXT.strip())


def test_a_corpus_in_json_lines_is_its_texts_end_to_end(tokenizer, tmp_path):
    lines = [json.dumps({"id": n, "text": text}) for n, text in enumerate(["One.", "Two.", None])]
    (path := tmp_path / "corpus.jsonl").write_text("\n".join(lines))
    assert list(reader.windows(path, tokenizer, 999)) == [tokenizer.encode("One.\nTwo.")]


def test_an_interrupted_probe_resumes_to_the_same_result(hybrid, tmp_path):
    files = [tmp_path / "<b>.md", tmp_path / "pairs.jsonl"]
    files[0].write_text(TEXT, "utf-8")
    files[1].write_text('{"question": "Who keeps bees?", "answer": "Ada"}')
    stages = []

    def run(out, stop=None):
        def report(stage, *_):
            if len(stages) == stop:
                raise KeyboardInterrupt
            stages.append(stage)

        stages.clear()
        return jaxmem.probe(files, tmp_path / out, model=hybrid, settings=SETTINGS, report=report)

    whole, count = run("whole"), len(stages)
    with pytest.raises(KeyboardInterrupt):
        run("cut", stop=3)
    with pytest.raises(jaxmem.InputError, match="a probe of other files"):
        jaxmem.probe(files[0], tmp_path / "cut", model=hybrid, settings=SETTINGS)
    assert run("cut") == whole == json.loads((tmp_path / "cut/probe.json").read_text())
    assert len(stages) == count - 2 and whole["files"][1]["windows"] == 1
    assert run("cut") == whole and not stages
    assert "&lt;b&gt;.md" in (tmp_path / "cut/report.html").read_text("utf-8")


def test_a_memorys_spectrum_is_that_of_its_dense_change(tmp_path, capsys):
    stored = Path(__file__).parents[1] / "references/memory-v1"
    memory = shutil.copytree(stored / "memory", tmp_path / "memory")
    main(["probe", str(memory), "--model", str(stored / "model"), "--out", str(tmp_path / "out")])
    changes = json.loads((tmp_path / "out/probe.json").read_text())["changes"]
    delta = dense(jaxmem.Memory.open(memory, stored / "model").fast_weights())
    assert len(changes) == len(delta) > 0 and "Nuclear norm" in capsys.readouterr().out
    for change in changes:
        expected = np.linalg.svd(delta[change["layer"], change["projection"]], compute_uv=False)
        assert change["rank"] == (expected > 1e-4 * expected[0]).sum() > 0
        assert change["nuclear_norm"] == pytest.approx(expected.sum(), 1e-4)


def test_mistakes_are_named(hybrid, checkpoint, tmp_path):
    (short := tmp_path / "short.txt").write_text("Hi")
    (empty := tmp_path / "empty.txt").write_text(" \n")
    small = shutil.copytree(Path(__file__).parents[1] / "references/qwen3_5", tmp_path / "small")
    shutil.copy(hybrid / "tokenizer.json", small)  # with no chat template, which is no mistake
    for files, model, cause in [
        (short, small, "vocab_size is 96"),
        (short, checkpoint, "no linear-attention layer"),
        (short, None, "--model"),
        (short, hybrid, "No text has 16 tokens"),
        ([short, empty], hybrid, r"empty\.txt is empty"),
        (tmp_path / "gone.txt", hybrid, "Cannot read"),
        (tmp_path, hybrid, "not a memory"),
    ]:
        with pytest.raises(jaxmem.InputError, match=cause):
            jaxmem.probe(files, tmp_path / "out", model=model)
