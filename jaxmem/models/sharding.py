"""Partition specs, and `shard_map` of a function of one episode over a mesh."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from flax import nnx
from jax.sharding import Mesh, NamedSharding

from jaxmem.batching import in_batches, map_rows
from jaxmem.models.config import DecoderConfig
from jaxmem.models.decoder import Decoder
from jaxmem.models.mesh import DATA, MODEL, moved, rows_of

Tree = TypeVar("Tree")


def spec_for(
    axes: Sequence[str | None], config: DecoderConfig, mesh: Mesh, *, master: bool = False
) -> jax.P:
    """The partition spec for logical axes. An axis that the mesh does not divide is replicated.

    Args:
        master: also split over `data`, as weights are while they are trained.
    """
    # A head's queries stay with its keys and values.
    units = {"heads": config.kv_heads, "kv_heads": config.kv_heads, "mlp": config.mlp_width}
    units |= {"vocab": config.vocab_size} | ({"embed": config.width} if master else {})

    def over(axis: str | None) -> str | None:
        name = DATA if axis == "embed" else MODEL
        return name if axis in units and units[axis] % mesh.shape[name] == 0 else None

    return jax.P(*map(over, axes))


def specs(tree: Any, mesh: Mesh, *, master: bool = False) -> Any:
    """Every decoder in `tree` is split, and all else is replicated."""

    def of_node(node: Any) -> Any:
        def of_param(param: nnx.Param) -> Any:
            def of_array(x: Any) -> jax.P:
                axes = (None,) * (x.ndim - len(param.logical_axes)) + param.logical_axes
                return spec_for(axes, node.config, mesh, master=master)

            return jax.tree.map(of_array, param)

        if not isinstance(node, Decoder):
            return jax.P()
        return jax.tree.map(of_param, node, is_leaf=lambda x: isinstance(x, nnx.Param))

    return jax.tree.map(of_node, tree, is_leaf=lambda x: isinstance(x, Decoder))


def shardings(tree: Any, mesh: Mesh, *, master: bool = False) -> Any:
    return jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs(tree, mesh, master=master))


def placed(tree: Tree, mesh: Mesh | None, *, master: bool = False) -> Tree:
    return jax.tree.map(moved, tree, shardings(tree, mesh, master=master)) if mesh else tree


def mesh_of(model: Decoder) -> Mesh | None:
    """The mesh that a model is placed on. Call it on the host: a traced array has none."""
    mesh = getattr(model.embedding[...].sharding, "mesh", None)
    return mesh if mesh and mesh.axis_names == (DATA, MODEL) else None


def over_mesh(f: Callable[..., Tree], mesh: Mesh | None, shared: Any, *each: Any) -> Tree:
    """`f(shared, *row)` for each row of `each`. The mesh's `data` must divide their number.

    Each device runs `f` on its own rows and its own part of θ₀, and nothing crosses `data`.
    """

    def on_a_device(shared: Any, each: Any) -> Tree:
        return map_rows(lambda *row: f(shared, *row), *each)

    if mesh is None:
        return on_a_device(shared, each)
    # With `check_vma`, a write's gradient for a Δ that starts replicated would sum over episodes.
    return jax.shard_map(
        on_a_device,
        mesh=mesh,
        in_specs=(specs(shared, mesh), jax.P(DATA)),
        out_specs=jax.P(DATA),
        check_vma=False,
    )(shared, each)


def in_parts(f: Callable[..., Tree], mesh: Mesh, shared: Any, *batch: Any) -> Tree:
    """`f(shared, *batch)`, with each row of the mesh given an equal part of the batch."""
    parts = in_batches(batch, len(jax.tree.leaves(batch)[0]) // rows_of(mesh))
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), over_mesh(f, mesh, shared, *parts))
