"""How an outer gradient passes through inner updates. None of this changes a forward value."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeVar, get_args

import jax
import jax.numpy as jnp

from jaxmem.batching import in_batches, take
from jaxmem.errors import require_positive, unknown

Carry = TypeVar("Carry")
X = TypeVar("X")
Y = TypeVar("Y")
Mode = Literal["exact", "truncated", "first_order"]

_NESTED_FROM = 16  # a shorter scan keeps every carry, and saves a forward pass


@dataclass(frozen=True)
class Unrolling:
    """How an outer gradient passes through the writes. It changes no forward value."""

    mode: Mode = "exact"
    """`truncated` goes back through `last_writes` writes; `first_order` through all of them, but
    treats each inner gradient as a constant."""
    last_writes: int = 1
    remat: bool = True
    """Compute each step's activations again in the backward pass, and do not keep them."""

    def __post_init__(self) -> None:
        if self.mode not in get_args(Mode):
            raise unknown("mode", self.mode, get_args(Mode))
        require_positive(self, "last_writes")

    def inner(self, gradient: X) -> X:
        """A rule passes each gradient that it takes through here."""
        return jax.lax.stop_gradient(gradient) if self.mode == "first_order" else gradient

    def scan(
        self, step: Callable[[Carry, X], tuple[Carry, Y]], carry: Carry, xs: X
    ) -> tuple[Carry, Y]:
        """`lax.scan`. With `remat`, n steps keep about 2√n carries and one step's activations."""
        length = len(jax.tree.leaves(xs)[0])
        if not self.remat or length == 1:
            return jax.lax.scan(step, carry, xs)

        def run(carry: Carry, xs: X) -> tuple[Carry, Y]:
            return jax.lax.scan(jax.checkpoint(step, prevent_cse=False), carry, xs)

        if length < _NESTED_FROM:
            return run(carry, xs)
        size = math.isqrt(length)
        whole = length - length % size
        groups = in_batches(take(xs, slice(whole)), size)
        carry, grouped = jax.lax.scan(jax.checkpoint(run, prevent_cse=False), carry, groups)
        ys = jax.tree.map(lambda y: y.reshape(whole, *y.shape[2:]), grouped)
        if whole == length:
            return carry, ys
        carry, rest = run(carry, take(xs, slice(whole, None)))
        return carry, jax.tree.map(lambda *parts: jnp.concatenate(parts), ys, rest)


EXACT = Unrolling()
