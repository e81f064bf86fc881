"""Times jaxmem beside transformers with PEFT, on the same work, after checking that they agree.

    python -m experiments.peft_baseline --model HuggingFaceTB/SmolLM2-135M-Instruct

`--model` may also be one of `jaxmem bench`'s shapes, which needs no download.
"""

import json
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
import peft
import torch
import transformers
import tyro

import jaxmem
from experiments.peft_agent import Peer, rows_of
from jaxmem.batching import take
from jaxmem.data.hub import checkpoint_folder
from jaxmem.hardware import model_cases
from jaxmem.hardware.bench import word_tokenizer
from jaxmem.hardware.ceilings import measure_ceilings
from jaxmem.hardware.model_cases import BENCH_SETTINGS, EPISODES
from jaxmem.hardware.shapes import SHAPES
from jaxmem.hardware.timing import Case, clocked, compiled
from jaxmem.models.checkpoint import resolve_dtype
from jaxmem.models.decoder import Decoder, random_model

Suite = Literal["write", "decode", "rollout"]
KEY = jax.random.key(0)
LIMITS = {
    "float32": {"token_gap": 2e-3, "b_error": 0.01},
    # transformers rounds every activation to 8 bits, its logits included.
    "bfloat16": {"token_gap": 0.25, "b_error": 0.1},
}


class Match(NamedTuple):
    case: Case
    peers: dict[str, Callable[[Any], Any]]
    """Ways to do the work with PEFT, given our result. The fastest is the baseline."""
    differences: Callable[[Any, Any], dict[str, float]]
    """Between our result and a peer's."""


def b_error(delta: Any, theirs: Any) -> float:
    """The largest relative error of a site's B, by the Frobenius norm."""
    norm = np.linalg.norm
    return max(float(norm(b - theirs[s]) / max(norm(b), 1e-30)) for s, (_, b) in delta.items())


def matches(suite: Suite, model: Any, tokenizer: Any, peer: Peer) -> Iterator[Match]:
    cases = getattr(model_cases, f"{suite}_cases")(model, tokenizer, BENCH_SETTINGS, KEY)
    if suite == "write":
        sgd = next(cases)
        start, rows = sgd.arguments["state"].fast_weights, rows_of(sgd.arguments["lesson"])

        def write(lean: bool, _: Any) -> Any:
            peer.load(0, start)
            peer.write(0, rows, lean)
            return peer.b_factors(0)

        peers = {"answers' logits": partial(write, True), "all logits": partial(write, False)}
        yield Match(sgd, peers, lambda ours, b: {"b_error": b_error(ours[0].fast_weights, b)})
        yield Match(next(cases), peers, lambda *_: {})  # PEFT has no `ridge`, and does `sgd`'s work
    elif suite == "decode":

        def decode(prompts: Any, ours: Any) -> Any:
            return peer.decode(prompts, ours.tokens)

        for case in cases:
            peer.load(0, case.arguments["fast_weights"])
            peers = {"generate": partial(decode, case.arguments["prompts"].to_lists())}
            yield Match(case, peers, lambda *_: {"token_gap": peer.largest_gap()})
    else:
        [case] = cases

        def play(size: int, ours: Any) -> Any:
            return peer.episodes(ours[1], size, **case.arguments)

        def differences(ours: Any, theirs: Any) -> dict[str, float]:
            state, trajectory = ours
            steps, answers = trajectory.steps, trajectory.answers
            extracted = [row for row in steps.extraction.generation.tokens.to_lists() if row]
            deltas = (take(state.memory.fast_weights, n) for n in range(EPISODES))
            same_text = (extracted, answers.generation.tokens.to_lists()) == theirs[:2]
            return {
                "token_gap": peer.largest_gap() if same_text else np.inf,
                "b_error": max(map(b_error, deltas, theirs[2])),
            }

        yield Match(case, {"in one batch": partial(play, EPISODES)}, differences)


def race(match: Match, limits: dict[str, float], repeats: int) -> dict[str, Any]:
    """The sides take turns, so that a change in the machine's load reaches both."""
    case = match.case
    ours, compile_seconds = compiled(case)
    result = ours()
    if not case.error(result) <= case.tolerance:
        raise SystemExit(f"{case.name}: our result is wrong.")
    peers = {name: partial(run, result) for name, run in match.peers.items()}
    differences = {name: match.differences(result, run()) for name, run in peers.items()}
    for name, found in differences.items():
        if not all(size <= limits[kind] for kind, size in found.items()):
            raise SystemExit(f"{case.name}: PEFT, {name}, gives another result: {found}.")
    times = np.array([[clocked(run)[1] for run in (ours, *peers.values())] for _ in range(repeats)])
    medians = np.median(times, 0)
    ratios = times[:, 1 + medians[1:].argmin()] / times[:, 0]
    cached = None
    if jax.config.jax_compilation_cache_dir:
        jax.clear_caches()
        cached = compiled(case)[1]
    return {
        "case": case.name,
        "seconds": medians[0],
        "peer_seconds": dict(zip(peers, medians[1:], strict=True)),
        "times_faster": medians[1:].min() / medians[0],
        "times_faster_range": [ratios.min(), ratios.max()],
        "differences": differences,
        "compile_seconds": compile_seconds,
        "cached_compile_seconds": cached,
        "flops": case.flops,
        "bytes": case.bytes,
    }


def in_transformers(model: Decoder, device: str) -> transformers.PreTrainedModel:
    """A copy of a model that has one of `jaxmem bench`'s shapes."""
    c, tensors = model.config, {name: torch.from_dlpack(x) for name, x in model.tensors()}
    family = transformers.Qwen3Config if c.qk_norm else transformers.LlamaConfig
    config = family(
        vocab_size=c.vocab_size,
        hidden_size=c.width,
        intermediate_size=c.mlp_width,
        num_hidden_layers=c.layers,
        num_attention_heads=c.heads,
        num_key_value_heads=c.kv_heads,
        head_dim=c.head_width,
        rms_norm_eps=c.norm_epsilon,
        rope_parameters={"rope_type": "default", "rope_theta": c.rope_theta},
        tie_word_embeddings=c.tied_head,
        eos_token_id=None,
    )
    embedding = tensors["model.embed_tokens.weight"]
    with torch.device(device):
        copy = transformers.AutoModelForCausalLM.from_config(config, dtype=embedding.dtype)
    copy.load_state_dict({"lm_head.weight": embedding} | tensors)
    return copy


def both_sides(model: str, dtype: str) -> tuple[Decoder, Any, Peer]:
    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    if model in SHAPES:
        ours = random_model(SHAPES[model], KEY, dtype, scan_layers=device != "cpu")
        tokenizer, base = word_tokenizer(BENCH_SETTINGS), in_transformers(ours, device)
    else:
        folder = checkpoint_folder(model, weights=True)
        ours, tokenizer = jaxmem.load_model(folder, dtype), jaxmem.load_tokenizer(folder)
        base = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device)
    return ours, tokenizer, Peer(base, BENCH_SETTINGS.sgd, EPISODES)


def compared(
    model: str, suites: tuple[Suite, ...], dtype: str, repeats: int
) -> Iterator[dict[str, Any]]:
    """A row for each case. Both sides keep θ₀ in `dtype`, and Δ in float32."""
    name = resolve_dtype(dtype).name
    if name == "float32":  # as torch does
        jax.config.update("jax_default_matmul_precision", "highest")
    ours, tokenizer, peer = both_sides(model, name)
    ceilings = measure_ceilings(name)
    about = {"model": model, "dtype": name, "device": jax.devices()[0].device_kind}
    about |= {module.__name__: module.__version__ for module in (jax, torch, transformers, peft)}
    for suite in suites:
        for match in matches(suite, ours, tokenizer, peer):
            row = race(match, LIMITS[name], repeats)
            yield row | ceilings.against(row) | about


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    suites: tuple[Suite, ...] = ("write", "decode", "rollout"),
    dtype: Literal["auto", "float32", "bfloat16"] = "auto",
    repeats: int = 5,
) -> None:
    """Prints a line of JSON for each case, with the time to compile it again from the disk."""
    with tempfile.TemporaryDirectory() as scratch:
        jax.config.update("jax_compilation_cache_dir", scratch)
        for row in compared(model, suites, dtype, repeats):
            print(json.dumps(row), flush=True)


if __name__ == "__main__":
    tyro.cli(main)
