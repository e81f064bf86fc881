"""The commands about devices: `bench` and `plan`."""

import json as json_module
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro

from jaxmem.cli.options import Assignments


def bench(
    suite: Literal[
        "all", "kernels", "read", "delta", "write", "prefill", "decode", "rollout"
    ] = "all",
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
        tune: Use the fastest in each kernel case from now on, whatever was chosen at first use.
        repeats: Timed runs of each case.
        plot: Where the roofline is drawn.
        json: Print a line of JSON for each case.
        seed: Seeds the weights.
    """
    from jaxmem.data.progress import show_progress
    from jaxmem.hardware.bench import bench
    from jaxmem.hardware.model_cases import BENCH_SETTINGS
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
    if failed := [row for row in rows if row["failure"]]:
        lines = ("{case} ({implementation}): {failure}".format(**row) for row in failed)
        sys.exit("\n  ".join(["jaxmem: these were not timed.", *lines]))


def _print_rows(rows: list[dict[str, Any]]) -> None:
    from jaxmem.cli.printing import print_table

    def cells(row: dict[str, Any]) -> list[Any]:
        if not row["seconds"]:
            return ["failed", None, None]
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


def plan(
    config: Annotated[Path, tyro.conf.arg(metavar="CONFIG.toml")],
    /,
    topology: str | None = None,
    device: str | None = None,
    writes: int = 8,
    json: bool = False,
    set: Assignments = (),
) -> None:
    """Say whether a GRPO configuration fits its devices, with no weights and no such device.

    Args:
        config: The training configuration.
        topology: Compile for a TPU slice, as v5e:16x16, or for virtual devices, as cpu:8.
        device: In its place, estimate from shapes: h100, h200, a100, v4, v5e, v5p or v6e.
        writes: In the longest episode.
        json: Print one JSON object.
    """
    from jaxmem.data.progress import show_progress
    from jaxmem.hardware.plan import plan
    from jaxmem.settings import override
    from jaxmem.training.config import Training

    training = override(Training(), set, config)
    with show_progress() as report:
        result = plan(training, topology=topology, device=device, writes=writes, report=report)
    if json:
        print(json_module.dumps(result))
    else:
        _print_plan(result, topology or device)


def _print_plan(result: dict[str, Any], target: str | None) -> None:
    from jaxmem.cli.printing import print_table

    def cells(program: dict[str, Any]) -> list[Any]:
        counts = (f"{count} {kind}" for kind, count in program.get("collectives", {}).items())
        size = program["bytes_per_device"]
        return [size and size / 1e9, program.get("refusal") or ", ".join(counts) or None]

    how = "Compiled" if result["method"] == "compiled" else "Only an estimate, from shapes,"
    print_table(
        "{} for {} as a mesh of {data} × {model}:".format(how, target, **result["mesh"]),
        ["Program", "GB a device", "Collectives"],
        ([name, *cells(program)] for name, program in result["programs"].items()),
    )
    verdict = "fits" if result["fits"] else "does not fit"
    print(f"It {verdict} in {result['limit'] / 1e9:.1f} GB.", *result["advice"], sep="\n")
