"""The `jaxmem` command. Each subcommand imports what it needs, so that `--help` is instant."""

import atexit
import gc
import io
import logging
import sys
from collections.abc import Sequence

import tyro

from jaxmem import __version__
from jaxmem.cli import evaluation, hardware, probes, serving, store, training
from jaxmem.cli.options import Assignments
from jaxmem.data.hub import DEFAULT_MODEL
from jaxmem.errors import InputError


def demo(model: str = DEFAULT_MODEL, seed: int = 0, set: Assignments = ()) -> None:
    """Read a bundled chat into fast weights, then answer from them with the chat gone.

    Args:
        model: A Hugging Face id or a folder.
        seed: Seeds all sampling.
    """
    from jaxmem.cli.demo import DEMO_SETTINGS, run_demo
    from jaxmem.cli.printing import print_demo
    from jaxmem.data.cache import keep_compilations
    from jaxmem.data.progress import show_progress
    from jaxmem.settings import override

    settings = override(DEMO_SETTINGS, set)
    keep_compilations()
    with show_progress() as report:
        result = run_demo(model, settings=settings, seed=seed, report=report)
    print_demo(result)


class _Warnings(logging.Handler):
    """Looks `sys.stderr` up each time, because a progress bar replaces it to stay in place."""

    def emit(self, record: logging.LogRecord) -> None:
        print(f"warning: {self.format(record)}", file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> None:
    if list(sys.argv[1:] if arguments is None else arguments) == ["--version"]:
        print(f"jaxmem {__version__}")
        return
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal may have no ✓, or no θ
        sys.stdout.reconfigure(errors="replace")
    gc.set_threshold(50_000)  # importing and tracing make many objects, and few cycles
    atexit.register(gc.freeze)  # or the exit spends a second on them
    logger = logging.getLogger("jaxmem")
    logger.handlers, logger.propagate = [_Warnings()], False
    try:
        tyro.extras.subcommand_cli_from_dict(
            {
                "demo": demo,
                "chat": serving.chat,
                "serve": serving.serve,
                "mcp": serving.mcp,
                "learn": store.learn,
                "ask": store.ask,
                "show": store.show,
                "forget": store.forget,
                "rewrite": store.rewrite,
                "export": store.export,
                "eval": evaluation.evaluate,
                "score": evaluation.score,
                "compare": evaluation.compare,
                "profile": evaluation.profile,
                "train": training.train,
                "sweep": training.sweep,
                "probe": probes.probe,
                "prune": probes.prune,
                "bench": hardware.bench,
                "plan": hardware.plan,
            },
            prog="jaxmem",
            description="Memory in a language model's weights. --version prints the version.",
            args=arguments,
            config=(tyro.conf.FlagCreatePairsOff, tyro.conf.DisallowNone),
        )
    except InputError as error:
        print(f"jaxmem: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        print("jaxmem: interrupted.", file=sys.stderr)
        sys.exit(130)
