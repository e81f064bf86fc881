"""A mixture of experts, as in Qwen3-Next: top-k routed MLPs, and one shared expert."""

from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxmem.batching import run_if
from jaxmem.models.config import ExpertsConfig
from jaxmem.models.parts import Linear, Projection, Source
from jaxmem_kernels import projection


def _mlp(x: Array, matrices: Sequence[Array]) -> Array:
    gate, up, down = matrices
    return projection(jax.nn.silu(projection(x, gate)) * projection(x, up), down)


class Experts(nnx.Module):
    """A mixture-of-experts block. On a mesh, it is replicated over `model`."""

    def __init__(self, width: int, sizes: ExpertsConfig, source: Source) -> None:
        def linear(path: str, *shape: int) -> Linear:
            return Linear(source, Projection(f"mlp.{path}", None, None), shape, by_output=False)

        def mlp(path: str, inner: int, *count: int) -> list[Linear]:
            shapes = {"gate": (width, inner), "up": (width, inner), "down": (inner, width)}
            return [linear(f"{path}.{name}_proj", *count, *x) for name, x in shapes.items()]

        self.chosen, self.normalised = sizes.chosen, sizes.normalised
        self.router = linear("gate", width, sizes.count)
        self.routed = nnx.data(mlp("experts.*", sizes.width, sizes.count))
        self.shared = nnx.data(mlp("shared_expert", sizes.shared_width))
        self.shared_gate = linear("shared_expert_gate", width, 1)

    def tensors(self) -> Iterator[tuple[str, Array]]:
        for part in (self.router, *self.routed, *self.shared, self.shared_gate):
            yield from part.tensors()

    def __call__(self, x: Float[Array, "rows time width"]) -> Float[Array, "rows time width"]:
        """An expert runs on all tokens if any picked it, and is not even read otherwise."""
        weights, picks = jax.lax.top_k(jax.nn.softmax(self.router(x)), self.chosen)
        if self.normalised:
            weights /= weights.sum(-1, keepdims=True)

        @jax.checkpoint
        def add(total: Array, expert: Int[Array, ""]) -> tuple[Array, None]:
            def run(x: Array) -> Array:
                share = weights.sum(-1, keepdims=True, where=picks == expert)
                return share * _mlp(x, [part.matrix[expert] for part in self.routed])

            return total + run_if((picks == expert).any(), run, x), None

        shared = jax.nn.sigmoid(self.shared_gate(x)) * _mlp(x, [m.matrix for m in self.shared])
        return jax.lax.scan(add, shared, jnp.arange(self.router.whole_shape[1]))[0]
