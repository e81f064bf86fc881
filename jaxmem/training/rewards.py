"""Rewards: plain functions from a reply and its question to a number."""

import math
from numbers import Real
from pathlib import Path

import numpy as np

from jaxmem.data.episodes import Question
from jaxmem.errors import InputError, require, unknown
from jaxmem.evaluation.benchmarks import Benchmark
from jaxmem.evaluation.judge import Judge
from jaxmem.settings import imported
from jaxmem.training.config import Grpo, Reward, Training


def find_reward(config: Training, benchmark: Benchmark, out: Path) -> Reward | None:
    """`f1`, `em` and `judge` are the benchmark's own. A dialogue has none: it scores itself."""
    name = config.grpo.reward
    if benchmark.converses:
        require(
            name == Grpo.reward, f"{benchmark.name} scores its own dialogues: leave grpo.reward."
        )
        return None
    if callable(name) or ":" in name:
        function = name if callable(name) else imported(name)
        require(callable(function), f"grpo.reward: {name} must be a function.")
        return _checked(function)
    if name == "judge":
        require(bool(config.judge.model), "grpo.reward = judge needs a judge.model.")
        benchmark.check_judge(config)
        judge = Judge(config.judge, out / "verdicts")
        return lambda reply, question: judge(benchmark.checks(reply, question)) if reply else 0.0
    if name not in ("f1", "em"):
        raise unknown("reward", name, ("f1", "em", "judge"))
    if benchmark.f1 is None:
        raise InputError(f"{benchmark.name} has no reference answers. Set grpo.reward = judge.")
    return _checked(benchmark.f1 if name == "f1" else benchmark.em)


def _checked(reward: Reward) -> Reward:
    def checked(reply: str, question: Question) -> float | None:
        if (value := reward(reply, question)) is None:
            return None
        number = np.asarray(value).item() if np.shape(value) == () else None
        if not (isinstance(number, Real) and math.isfinite(number)):
            raise InputError(
                f"The reward of {reply!r} for {question.id} is {value!r}. "
                "It must be a finite number, or None."
            )
        return float(number)

    return checked
