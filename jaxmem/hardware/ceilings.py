"""The most that this device was seen to compute and to read in a second, and the roofline."""

import io
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxmem.data.files import write_bytes
from jaxmem.hardware.timing import timed
from jaxmem_kernels import projection


class Ceilings(NamedTuple):
    flops_per_second: float
    bytes_per_second: float

    def against(self, row: dict[str, Any]) -> dict[str, Any]:
        """Which ceiling limits a measured case, and the share of it that the case reached."""
        least = {
            "compute": row["flops"] / self.flops_per_second,
            "bandwidth": row["bytes"] / self.bytes_per_second,
        }
        bound = max(least, key=least.__getitem__)
        share = row["seconds"] and least[bound] / row["seconds"]
        return {"bound": bound, "share_of_ceiling": share} | self._asdict()


def measure_ceilings(dtype: DTypeLike) -> Ceilings:
    """The faster of two products, and of three ways to read more than any cache holds."""

    def fastest(function: Callable[..., Any], *arguments: jax.Array) -> float:
        program = jax.jit(function)
        jax.block_until_ready(program(*arguments))
        return timed(lambda: program(*arguments), 5).fastest

    side, rows = (2048, 2**17) if jax.default_backend() == "cpu" else (8192, 2**20)
    noise = jax.random.normal(jax.random.key(0), (side, side), dtype)  # zeros draw less power
    tall = jnp.tile(noise[:1024, :1024], (rows // 1024, 1))
    narrow = noise[: side // 4]
    readers = (jnp.max, lambda w: w @ w[0], lambda w: jnp.ones(rows, dtype) @ w)
    return Ceilings(
        max(
            2 * side * w.size / fastest(projection, noise[:, : len(w)], w) for w in (noise, narrow)
        ),
        tall.nbytes / min(fastest(reader, tall) for reader in readers),
    )


def plot_roofline(path: Path, rows: Sequence[dict[str, Any]], ceilings: Ceilings) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 5), layout="constrained")
    axes = figure.add_subplot(xscale="log", yscale="log", xlabel="FLOP per byte", ylabel="GFLOP/s")
    axes.set_title(rows[0]["device"])
    intensities = [row["flops"] / row["bytes"] for row in rows]
    knee = ceilings.flops_per_second / ceilings.bytes_per_second
    line = np.array([min(*intensities, knee) / 2, knee, max(*intensities, knee) * 2])
    axes.plot(line, np.minimum(line, knee) * ceilings.bytes_per_second / 1e9, "k", label="ceiling")
    cases = list(dict.fromkeys(row["case"] for row in rows))
    for row, intensity in zip(rows, intensities, strict=True):
        if row["seconds"]:
            number, by_kernel = cases.index(row["case"]), ":" in row["implementation"]
            axes.plot(
                intensity,
                row["flops"] / row["seconds"] / 1e9,
                f"C{number % 10}{'os^'[number // 10 % 3]}",
                fillstyle="none" if by_kernel else "full",
                label=None if by_kernel else row["case"],
            )
    figure.legend(loc="outside right center", frameon=False, fontsize=8, title="hollow: a kernel")
    figure.savefig(image := io.BytesIO(), format=path.suffix[1:], dpi=90)
    write_bytes(path, image.getvalue())
