"""How an outer gradient passes through inner updates. None of this changes a forward value."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, get_args

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jaxmem.batching import in_batches, take
from jaxmem.errors import require_positive, unknown

Carry = TypeVar("Carry")
X = TypeVar("X")
Y = TypeVar("Y")
Mode = Literal["exact", "truncated", "first_order"]

_INNER = "inner_gradient"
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
        if self.mode != "first_order":
            return gradient
        return jax.tree.map(lambda x: checkpoint_name(x, _INNER), jax.lax.stop_gradient(gradient))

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


def escapes_inner(f: Callable[[X], Any], x: X) -> bool:
    """Whether a gradient that `f` takes reaches its result by any way but a first-order `inner`.

    JAX marks each operation of a backward pass in the jaxpr, so this follows their outputs.
    """
    jaxpr = jax.make_jaxpr(f)(x).jaxpr
    return any(_from_gradient(jaxpr, [False] * len(jaxpr.invars)))


def _from_gradient(jaxpr: Any, inputs: Sequence[bool]) -> list[bool]:
    """For each output. The body of a loop or a branch takes the last of its operation's inputs."""
    marked = {id(v) for v, is_ in zip(jaxpr.invars[::-1], inputs[::-1], strict=False) if is_}
    for equation in jaxpr.eqns:
        given = [id(v) in marked for v in equation.invars]
        if equation.params.get("name") == _INNER:
            continue
        if "transpose(" in str(equation.source_info.name_stack):
            outputs = [True] * len(equation.outvars)
        elif bodies := [_from_gradient(body, given) for body in _bodies(equation)]:
            outputs = list(map(any, zip(*bodies, strict=True)))
        else:
            outputs = [any(given)] * len(equation.outvars)
        marked |= {id(v) for v, is_ in zip(equation.outvars, outputs, strict=True) if is_}
    return [id(v) in marked for v in jaxpr.outvars]


def _bodies(equation: Any) -> Iterator[Any]:
    for key in equation.params.keys() & {"jaxpr", "call_jaxpr", "body_jaxpr", "branches"}:
        for body in equation.params[key] if key == "branches" else [equation.params[key]]:
            if len((body := getattr(body, "jaxpr", body)).outvars) == len(equation.outvars):
                yield body
