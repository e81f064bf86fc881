"""Checks of the operands that an operation is given."""

import jax
import jax.numpy as jnp


def check_shapes(axes: str, **arrays: jax.Array | jax.ShapeDtypeStruct) -> None:
    """Padding would hide a mismatch from a kernel."""
    sizes: dict[str, int] = {}
    for names, x in zip(axes.split(), arrays.values(), strict=True):
        if not jnp.issubdtype(x.dtype, jnp.floating):
            raise ValueError(f"The operands must be floating point, not {x.dtype}.")
        pairs = zip(names, x.shape, strict=False)
        if len(names) != x.ndim or any(sizes.setdefault(name, n) != n for name, n in pairs):
            shapes = ", ".join(f"{name} {x.shape}" for name, x in arrays.items())
            raise ValueError(f"These shapes do not fit together: {shapes}. For a batch, use vmap.")


def check_types(*arrays: jax.Array) -> None:
    for x in arrays:
        if x.dtype not in (jnp.float32, jnp.bfloat16):
            raise ValueError(f"The kernels take float32 or bfloat16, not {x.dtype}.")
