"""Changing a tree of frozen dataclasses by dotted keys, as `--set KEY=VALUE` does."""

import dataclasses
import math
import tomllib
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, TypeVar

from jaxmem.errors import InputError, require, unknown

T = TypeVar("T")


def _hints(settings: Any) -> dict[str, Any]:
    """The fields that text can set: all but the functions."""
    hints = typing.get_type_hints(type(settings))
    return {name: hint for name, hint in hints.items() if typing.get_origin(hint) is not Callable}


def flatten(settings: Any) -> dict[str, Any]:
    """Every setting's value by its dotted key."""
    flat: dict[str, Any] = {}
    for name in _hints(settings):
        value = getattr(settings, name)
        if dataclasses.is_dataclass(value):
            flat |= {f"{name}.{key}": inner for key, inner in flatten(value).items()}
        else:
            flat[name] = value
    return flat


def override(settings: T, assignments: Iterable[str]) -> T:
    """Applies `KEY=VALUE` strings together. A value is TOML, and a string needs no quotes."""
    known, texts = flatten(settings), {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        require(bool(equals), f"Write a setting as KEY=VALUE, not {assignment!r}.")
        if key.strip() not in known:
            raise unknown("setting", key.strip(), known)
        texts[key.strip()] = text
    return _replace(settings, texts, "")


def _replace(settings: Any, texts: Mapping[str, str], path: str) -> Any:
    changes = {}
    for name, hint in _hints(settings).items():
        if dataclasses.is_dataclass(value := getattr(settings, name)):
            changes[name] = _replace(value, texts, f"{path}{name}.")
        elif (key := path + name) in texts:
            changes[name] = _parse(texts[key], hint, key)
    try:
        return dataclasses.replace(settings, **changes)
    except InputError as error:
        raise InputError(f"{path}{error}") from error


def _parse(text: str, hint: Any, key: str) -> Any:
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        value = {"True": True, "False": False}.get(text, text)
    if hint is str and not isinstance(value, str):
        value = text
    try:
        return _convert(value, hint)
    except TypeError:
        raise InputError(f"{key} must be {_describe(hint)}, not {text!r}.") from None


def _convert(value: Any, hint: Any) -> Any:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is tuple and isinstance(value, list):
        hints = arguments[:1] * len(value) if arguments[-1] is ... else arguments
        if len(hints) == len(value):
            return tuple(map(_convert, value, hints))
    elif hint is float:
        if type(value) in (int, float) and math.isfinite(value):
            return float(value)
    elif type(value) is hint or (origin is Literal and value in arguments):
        return value
    raise TypeError


def _describe(hint: Any) -> str:
    if typing.get_origin(hint) is Literal:
        return "one of " + ", ".join(typing.get_args(hint))
    if typing.get_origin(hint) is tuple:
        return f"a list in square brackets, each item {_describe(typing.get_args(hint)[0])}"
    return {int: "a whole number", float: "a number", bool: "true or false", str: '"text"'}[hint]
