"""Times jaxmem beside transformers with PEFT, on the same work, after checking that they agree.

    python -m experiments.peft_baseline --model HuggingFaceTB/SmolLM2-135M-Instruct

`--model` may also be one of `jaxmem bench`'s shapes, which needs no download.
"""

import json
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
import torch
import transformers
import tyro

import jaxmem
from experiments.peft_agent import Peer, rows_of
from jaxmem.batching import take
from jaxmem.hardware import model_cases
from jaxmem.hardware.bench import write_word_tokenizer
from jaxmem.hardware.ceilings import measure_ceilings
from jaxmem.hardware.model_cases import BENCH_SETTINGS, DECODED, EPISODES
from jaxmem.hardware.shapes import SHAPES
from jaxmem.hardware.timing import Case, clocked, compiled
from jaxmem.host.hub import checkpoint_folder
from jaxmem.models.decoder import random_model
from jaxmem.models.export import write_tensors

Suite = Literal["write", "decode", "rollout"]
KEY = jax.random.key(0)
# The two sides must agree, so neither may round float32's products on a GPU.
jax.config.update("jax_default_matmul_precision", "highest")


class Match(NamedTuple):
    case: Case
    peers: dict[str, Callable[[], Any]]
    """Ways to do the work with PEFT. The fastest is the baseline."""
    agrees: Callable[[Any, Any], bool]


def same_b(delta: Any, theirs: Any) -> bool:
    return all(abs(b - theirs[s]).max() <= 0.01 * abs(b).max() for s, (_, b) in delta.items())


def matches(suite: Suite, model: Any, tokenizer: Any, peer: Peer) -> Iterator[Match]:
    cases = getattr(model_cases, f"{suite}_cases")(model, tokenizer, BENCH_SETTINGS, KEY)
    if suite == "write":
        sgd, ridge = cases
        start, rows = sgd.arguments["state"].fast_weights, rows_of(sgd.arguments["lesson"])

        def write(lean: bool) -> Any:
            peer.load(0, start)
            peer.write(0, rows, lean)
            return peer.b_factors(0)

        peers = {"answers' logits": partial(write, True), "all logits": partial(write, False)}
        yield Match(sgd, peers, lambda ours, theirs: same_b(ours[0].fast_weights, theirs))
        yield Match(ridge, peers, lambda *_: True)  # PEFT has no such rule, and does `sgd`'s work
    elif suite == "decode":
        for case in cases:
            peer.load(0, case.arguments["fast_weights"])
            run = partial(peer.decode, case.arguments["prompts"].to_lists(), DECODED)
            yield Match(
                case, {"generate": run}, lambda ours, theirs: ours.tokens.to_lists() == theirs
            )
    else:
        [case] = cases
        play = partial(peer.episodes, BENCH_SETTINGS, **case.arguments)

        def same_episodes(ours: Any, theirs: Any) -> bool:
            state, trajectory = ours
            steps, answers = trajectory.steps, trajectory.answers
            extracted = [row for row in steps.extraction.generation.tokens.to_lists() if row]
            deltas = (take(state.memory.fast_weights, n) for n in range(EPISODES))
            same_text = (extracted, answers.generation.tokens.to_lists()) == theirs[:2]
            return same_text and all(map(same_b, deltas, theirs[2]))

        peers = {"in one batch": partial(play, EPISODES), "in turn": partial(play, 1)}
        yield Match(case, peers, same_episodes)


def race(match: Match, repeats: int) -> dict[str, Any]:
    """The sides take turns, so that a change in the machine's load reaches both."""
    case = match.case
    ours, compile_seconds = compiled(case)
    result = ours()
    if not case.error(result) <= case.tolerance:
        raise SystemExit(f"{case.name}: our result is wrong.")
    for name, run in match.peers.items():
        if not match.agrees(result, run()):
            raise SystemExit(f"{case.name}: PEFT, {name}, gives another result.")
    sides = {"jaxmem": ours} | match.peers
    times = np.array([[clocked(run)[1] for run in sides.values()] for _ in range(repeats)])
    medians = np.median(times, 0)
    ratios = times[:, 1 + medians[1:].argmin()] / times[:, 0]
    jax.clear_caches()
    return {
        "case": case.name,
        "seconds": medians[0],
        "peer_seconds": dict(zip(match.peers, medians[1:], strict=True)),
        "times_faster": medians[1:].min() / medians[0],
        "times_faster_range": [ratios.min(), ratios.max()],
        "compile_seconds": compile_seconds,
        "cached_compile_seconds": compiled(case)[1],
        "flops": case.flops,
        "bytes": case.bytes,
    }


def write_random_checkpoint(shape: str, folder: Path) -> Path:
    c = SHAPES[shape]
    family = transformers.Qwen3Config if c.qk_norm else transformers.LlamaConfig
    family(
        vocab_size=c.vocab_size,
        hidden_size=c.width,
        intermediate_size=c.mlp_width,
        num_hidden_layers=c.layers,
        num_attention_heads=c.heads,
        num_key_value_heads=c.kv_heads,
        head_dim=c.head_width,
        tie_word_embeddings=c.tied_head,
        eos_token_id=None,
    ).save_pretrained(folder)
    write_tensors(random_model(c, KEY, scan_layers=False), folder)
    write_word_tokenizer(folder, BENCH_SETTINGS)
    return folder


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    suites: tuple[Suite, ...] = ("write", "decode", "rollout"),
    repeats: int = 5,
) -> None:
    """Prints a line of JSON for each case. Both sides use float32."""
    with tempfile.TemporaryDirectory() as scratch:
        jax.config.update("jax_compilation_cache_dir", f"{scratch}/compiled")
        if model in SHAPES:
            folder = write_random_checkpoint(model, Path(scratch))
        else:
            folder = checkpoint_folder(model, weights=True)
        ours, tokenizer = jaxmem.load_model(folder, "float32"), jaxmem.load_tokenizer(folder)
        device = "cuda" if jax.default_backend() == "gpu" else "cpu"
        peer = Peer(folder, BENCH_SETTINGS.sgd, EPISODES, device)
        ceilings = measure_ceilings("float32")
        about = {"device": jax.devices()[0].device_kind}
        about |= {module.__name__: module.__version__ for module in (jax, torch, transformers)}
        for suite in suites:
            for match in matches(suite, ours, tokenizer, peer):
                row = race(match, repeats)
                print(json.dumps(row | ceilings.against(row) | about), flush=True)


if __name__ == "__main__":
    tyro.cli(main)
