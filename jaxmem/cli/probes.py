"""The commands about linear-attention states: `probe` and `prune`."""

from pathlib import Path
from typing import Annotated, Any, Literal

import tyro

from jaxmem.cli.options import Assignments


def probe(
    files: Annotated[tuple[Path, ...], tyro.conf.arg(metavar="FILE...")],
    /,
    out: Path,
    model: str | None = None,
    seed: int = 0,
    set: Assignments = (),
) -> None:
    """Measure the rank of each linear-attention head's state, or of a memory's Δ.

    Args:
        files: Texts, or one memory's folder.
        out: The folder for probe.json and report.html. Run the same command again to resume.
        model: A Hugging Face id or a folder. A memory knows its own.
        seed: Changes nothing, since a probe does not sample.
    """
    from jaxmem.data.progress import show_progress
    from jaxmem.probes.probe import Probing, probe
    from jaxmem.settings import override

    with show_progress() as report:
        result = probe(files, out, model=model, settings=override(Probing(), set), report=report)
    (_print_states if result["kind"] == "states" else _print_changes)(result)
    print(f"The report is {out / 'report.html'}.")


def _print_states(result: dict[str, Any]) -> None:
    from jaxmem.cli.printing import print_table

    def cells(layer: int) -> list[Any]:
        heads = [head for head in result["heads"] if head["layer"] == layer]
        ranks, high = [h["rank"][-1] for h in heads], sum(h["stratum"] == "high" for h in heads)
        return [layer, len(heads), min(ranks), sum(ranks) / len(ranks), max(ranks), high]

    print_table(
        f"Effective ranks, of at most {result['most_rank']}, after {result['times'][-1]:,} tokens "
        f"(windows: {result['windows'][-1]}):",
        ["Layer", "Heads", "Least", "Mean", "Most", "In the high stratum"],
        map(cells, sorted({head["layer"] for head in result["heads"]})),
    )


def _print_changes(result: dict[str, Any]) -> None:
    from jaxmem.cli.printing import print_table

    rows = (
        [c["layer"], c["projection"], c["rank"], f"{c['nuclear_norm']:.4g}"]
        for c in result["changes"]
    )
    print_table("The memory's Δ:", ["Layer", "Projection", "Effective rank", "Nuclear norm"], rows)


def prune(
    model: str,
    probe: Path,
    fraction: float,
    out: Path,
    select: Literal["high", "low", "random"] = "high",
    texts: tuple[Path, ...] = (),
    seed: int = 0,
    set: Assignments = (),
) -> None:
    """Remove linear-attention heads by their rank and norm, and measure what that costs.

    Args:
        model: A Hugging Face id or a folder.
        probe: The folder that `jaxmem probe` wrote for this model.
        fraction: Of the heads, to remove.
        out: The folder for the smaller checkpoint and prune.json.
        select: The scores of the heads that the saved model loses. All three are measured.
        texts: For the perplexity. Without them, the texts that were probed.
        seed: Seeds the random selection.
    """
    from jaxmem.cli.printing import print_table
    from jaxmem.data.progress import show_progress
    from jaxmem.probes.prune import Pruning, prune
    from jaxmem.settings import override

    options: dict[str, Any] = {"fraction": fraction, "select": select, "texts": texts, "seed": seed}
    with show_progress() as report:
        settings = override(Pruning(), set)
        result = prune(model, probe, out, **options, settings=settings, report=report)

    def cells(row: dict[str, Any]) -> list[Any]:
        saved = 1 - row["state_bytes"] / result["before"]["state_bytes"]
        speed = "{tokens_per_second_before:,.0f} to {tokens_per_second:,.0f}"
        return [
            row["heads"],
            f"{row['state_bytes']:,}",
            f"{saved:.1%}",
            speed.format(**row) if "speedup" in row else None,
            f"{row['perplexity']:.2f}",
        ]

    print_table(
        f"Perplexity is over {result['tokens']:,} tokens.",
        ["Removed", "Heads", "State bytes", "Saved", "Tokens a second", "Perplexity"],
        (
            [name, *cells(row)]
            for name, row in ({"none": result["before"]} | result["after"]).items()
        ),
    )
    print(f"The model without its {select} heads is in {out}.")
