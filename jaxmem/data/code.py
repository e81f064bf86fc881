"""A hash of a user's function or class, so that a run does not go on under another."""

import inspect
from functools import partial
from typing import Any

from jaxmem.data.files import digest


def code_digest(value: Any) -> str:
    """Covers its source, and the numbers, strings and functions that are bound into it.

    It does not cover the globals that it reads, nor anything that can change as it runs.
    """
    return digest(_parts(value, ()))


def _source(value: Any) -> str:
    try:
        return inspect.getsource(value)
    except (OSError, TypeError):  # it is built in, or was typed at a prompt
        return getattr(value, "__qualname__", "")


def _parts(value: Any, within: tuple[Any, ...]) -> Any:
    if isinstance(value, str | int | float):
        return value
    if not callable(value) or value in within:
        return None
    source, bound = _source(value), list[Any]()
    if isinstance(value, partial):
        bound = [value.func, *value.args, *(x for item in value.keywords.items() for x in item)]
    elif inspect.isfunction(value):
        bound = [*(value.__defaults__ or ()), *inspect.getclosurevars(value).nonlocals.values()]
    elif not (inspect.isclass(value) or inspect.isroutine(value)):
        bound = [type(value), *getattr(value, "__dict__", {}).values()]
    return [source, *(_parts(x, (*within, value)) for x in bound)]
