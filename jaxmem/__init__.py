"""Memory in a language model's weights, as one compiled JAX rollout.

The names here are the public interface. Each is imported when it is first used, which keeps
`import jaxmem` and `jaxmem --help` free of JAX's start-up time.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxmem.data.episodes import Episode as Episode
    from jaxmem.data.episodes import Question as Question
    from jaxmem.data.episodes import Task as Task
    from jaxmem.data.episodes import Turn as Turn
    from jaxmem.data.user_files import read_file as read_file
    from jaxmem.demo import run_demo as run_demo
    from jaxmem.errors import InputError as InputError
    from jaxmem.evaluation.benchmarks import Benchmark as Benchmark
    from jaxmem.evaluation.compare import compare as compare
    from jaxmem.evaluation.datasets import dataset_builder as dataset_builder
    from jaxmem.evaluation.experiment import read_experiment as read_experiment
    from jaxmem.evaluation.predictions import score as score
    from jaxmem.evaluation.profiles import Profiling as Profiling
    from jaxmem.evaluation.profiles import evolve_profile as evolve_profile
    from jaxmem.evaluation.runner import evaluate as evaluate
    from jaxmem.hardware.bench import bench as bench
    from jaxmem.hardware.plan import plan as plan
    from jaxmem.memory.chain import quiz as quiz
    from jaxmem.memory.chain import write_all as write_all
    from jaxmem.memory.unrolling import Unrolling as Unrolling
    from jaxmem.models.checkpoint import load_model as load_model
    from jaxmem.models.forward import logits as logits
    from jaxmem.personal.memory import Memory as Memory
    from jaxmem.probes.probe import Probing as Probing
    from jaxmem.probes.probe import probe as probe
    from jaxmem.probes.prune import Pruning as Pruning
    from jaxmem.probes.prune import prune as prune
    from jaxmem.rollout.agents import Settings as Settings
    from jaxmem.rollout.agents import make_agent as make_agent
    from jaxmem.rollout.text_io import TextAgent as TextAgent
    from jaxmem.settings import override as override
    from jaxmem.text.tokenizer import load_tokenizer as load_tokenizer
    from jaxmem.tokens import Tokens as Tokens
    from jaxmem.training.config import Training as Training
    from jaxmem.training.trainer import train as train

_HOMES = {
    "Benchmark": "evaluation.benchmarks",
    "Episode": "data.episodes",
    "InputError": "errors",
    "Memory": "personal.memory",
    "Probing": "probes.probe",
    "Profiling": "evaluation.profiles",
    "Pruning": "probes.prune",
    "Question": "data.episodes",
    "Settings": "rollout.agents",
    "Task": "data.episodes",
    "TextAgent": "rollout.text_io",
    "Tokens": "tokens",
    "Training": "training.config",
    "Turn": "data.episodes",
    "Unrolling": "memory.unrolling",
    "bench": "hardware.bench",
    "compare": "evaluation.compare",
    "dataset_builder": "evaluation.datasets",
    "evaluate": "evaluation.runner",
    "evolve_profile": "evaluation.profiles",
    "load_model": "models.checkpoint",
    "load_tokenizer": "text.tokenizer",
    "logits": "models.forward",
    "make_agent": "rollout.agents",
    "override": "settings",
    "plan": "hardware.plan",
    "probe": "probes.probe",
    "prune": "probes.prune",
    "quiz": "memory.chain",
    "read_experiment": "evaluation.experiment",
    "read_file": "data.user_files",
    "run_demo": "demo",
    "score": "evaluation.predictions",
    "train": "training.trainer",
    "write_all": "memory.chain",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'jaxmem' has no attribute {name!r}")
    return getattr(importlib.import_module(f"jaxmem.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
