"""The command that measures the device: `bench`."""

import json as json_module
import sys
from pathlib import Path
from typing import Any, Literal

from jaxmem.cli.options import Assignments


def bench(
    suite: Literal["all", "kernels", "write", "decode", "rollout"] = "all",
    /,
    shape: str = "smollm2-135m",
    implementation: str = "auto",
    tune: bool = False,
    repeats: int = 5,
    plot: Path = Path("runs/roofline.png"),
    json: bool = False,
    seed: int = 0,
    set: Assignments = (),
) -> None:
    """Time this device on jaxmem's work, with random weights and no download.

    Args:
        suite: What to time.
        shape: tiny, smollm2-135m, smollm2-360m, smollm2-1.7b, qwen3-4b or qwen3-8b.
        implementation: Of the low-rank operations in a model, as `bench kernels` names them.
        tune: Remember the fastest implementation of each kernel case, and use it from now on.
        repeats: Timed runs of each case.
        plot: Where the roofline is drawn.
        json: Print a line of JSON for each case.
        seed: Seeds the weights.
    """
    from jaxmem.hardware.bench import bench
    from jaxmem.hardware.model_cases import BENCH_SETTINGS
    from jaxmem.host.progress import show_progress
    from jaxmem.settings import override

    with show_progress() as report:
        rows = bench(
            suite,
            shape=shape,
            settings=override(BENCH_SETTINGS, set),
            implementation=implementation,
            tune=tune,
            repeats=repeats,
            plot=plot,
            seed=seed,
            report=report,
        )
    if json:
        print(*map(json_module.dumps, rows), sep="\n")
    else:
        _print_rows(rows)
    print(f"The roofline is in {plot}.", file=sys.stderr)
    if wrong := [f"{row['case']} ({row['implementation']})" for row in rows if not row["seconds"]]:
        sys.exit(f"jaxmem: wrong results, which were not timed: {', '.join(wrong)}.")


def _print_rows(rows: list[dict[str, Any]]) -> None:
    from jaxmem.cli.printing import print_table

    def cells(row: dict[str, Any]) -> list[Any]:
        if not row["seconds"]:
            return ["wrong", None, None]
        median, low, high = (f"{1e3 * row[k]:,.2f}" for k in ("seconds", "fastest", "slowest"))
        return [median, f"{low} to {high}", f"{row['share_of_ceiling']:.0%} of {row['bound']}"]

    first = rows[0]
    print_table(
        f"{first['shape']} in {first['dtype']} on {first['device']}, whose ceilings are "
        f"{first['flops_per_second'] / 1e9:,.0f} GFLOP/s and "
        f"{first['bytes_per_second'] / 1e9:,.0f} GB/s:",
        ["Case", "By", "Median ms", "Range", "Reached", "Compile s"],
        ([row["case"], row["implementation"], *cells(row), row["compile_seconds"]] for row in rows),
    )
