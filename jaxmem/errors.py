"""`InputError`, the exception for invalid user input, and the checks that raise it."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A mistake in a file, setting or argument. The message names the cause and the fix."""


def require(condition: bool, message: str) -> None:
    if not condition:
        raise InputError(message)


def require_positive(settings: object, *names: str) -> None:
    for name in names:
        value = getattr(settings, name)
        require(value > 0, f"{name} must be above 0, but is {value}.")


def unknown(kind: str, name: str, known: Iterable[str], likely: Iterable[str] = ()) -> InputError:
    """The error for a name that is not one of `known`, with the nearest one that is.

    Unless it is a slip of a letter or two, one of `likely` is offered first.
    """
    names = list(known)
    nearest = (
        difflib.get_close_matches(name, names, n=1, cutoff=0.8)
        or difflib.get_close_matches(name, list(likely), n=1, cutoff=0)
        or difflib.get_close_matches(name, names, n=1)
    )
    hint = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(names)}."
    if not nearest and len(names) > 20:
        hint = "The manual lists them all."
    return InputError(f"Unknown {kind} {name!r}. {hint}")
