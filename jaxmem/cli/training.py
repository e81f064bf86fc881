"""The commands that train: `train` and `sweep`."""

from pathlib import Path
from typing import Annotated

import tyro

from jaxmem.cli.options import Assignments, Rule, with_rule
from jaxmem.errors import require

Config = Annotated[Path, tyro.conf.arg(metavar="CONFIG.toml", help="The training configuration.")]


def train(
    config: Config,
    /,
    out: Path | None = None,
    steps: int | None = None,
    seed: int | None = None,
    rule: Rule = None,
    set: Assignments = (),
) -> None:
    """Train a write rule or a model. Run the same command again to resume.

    Args:
        out: The folder for the run. Without it, runs/CONFIG.
        steps: Stop after this step. The learning rate still follows the configuration's steps.
        seed: In place of the configuration's.
    """
    from jaxmem.cli.printing import print_training
    from jaxmem.data.cache import keep_compilations
    from jaxmem.data.progress import show_progress
    from jaxmem.settings import override
    from jaxmem.training.config import Training
    from jaxmem.training.trainer import train

    changes = [*with_rule(set, rule), *[f"seed={seed}"] * (seed is not None)]
    training, out = override(Training(), changes, config), out or Path("runs", config.stem)
    keep_compilations()
    with show_progress() as report:
        result = train(training, out, steps=steps, report=report)
    print_training(result, out)


def sweep(
    config: Config,
    /,
    over: Annotated[
        tyro.conf.UseAppendAction[tuple[tuple[str, ...], ...]],
        tyro.conf.arg(metavar="KEY VALUE [VALUE ...]"),
    ] = (),
    seeds: tuple[int, ...] = (0, 1, 2),
    out: Path | None = None,
    rule: Rule = None,
    set: Assignments = (),
) -> None:
    """Train for each combination of settings and each seed. Run the same command again to resume.

    Args:
        over: A setting, and the values to try. May be given many times.
        seeds: Each combination is trained once with each.
        out: The folder for the runs. Without it, runs/CONFIG-sweep.
    """
    from jaxmem.cli.printing import print_sweep
    from jaxmem.data.cache import keep_compilations
    from jaxmem.data.progress import show_progress
    from jaxmem.settings import override
    from jaxmem.training.config import Training
    from jaxmem.training.sweep import sweep

    require(all(len(x) > 1 for x in over), "Write --over KEY VALUE VALUE, with spaces between.")
    grid = {key: values for key, *values in over}
    require(len(grid) == len(over), "Give all of a key's values after one --over.")
    training = override(Training(), with_rule(set, rule), config)
    out = out or Path("runs", f"{config.stem}-sweep")
    keep_compilations()
    with show_progress() as report:
        summary = sweep(training, out, grid, seeds=seeds, report=report)
    print_sweep(summary, out)
