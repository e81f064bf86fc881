"""Changing a tree of frozen dataclasses by dotted keys, from `KEY=VALUE` strings or a TOML file."""

import copy
import dataclasses
import json
import pkgutil
import sys
import tomllib
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, NamedTuple, NewType, TypeVar

import msgspec

from jaxmem.data.code import code_digest
from jaxmem.data.files import read_text, sha256
from jaxmem.errors import InputError, require, unknown

T = TypeVar("T")
Location = NewType("Location", str)
"""A setting that may name a file. In a TOML file, a relative one is looked for beside it first."""
_Finite = Annotated[float, msgspec.Meta(ge=-sys.float_info.max, le=sys.float_info.max)]
NOWHERE = Location("")
AUTO = Location("auto")
TOY = Location("toy")
"""Stands for a small untrained model, and never for a folder."""
NAMED_BY = "named_by"
"""In a field's metadata: the setting that names the field's dataclass, as `module:Name`."""


@dataclasses.dataclass(frozen=True)
class Unnamed:
    """What a `NAMED_BY` field holds when no class is named."""


def _named_fields(settings: Any) -> dict[str, str]:
    fields = dataclasses.fields(settings)
    return {f.name: f.metadata[NAMED_BY] for f in fields if NAMED_BY in f.metadata}


def make_named_parts(settings: Any, names: Mapping[str, Any] | None = None) -> None:
    """For `__post_init__`. A part that already has the named class keeps its own settings."""
    for part, key in _named_fields(settings).items():
        name = str((names or {}).get(key, getattr(settings, key)))
        kind = imported(name) if ":" in name else Unnamed
        if type(getattr(settings, part)) is not kind:
            try:
                dataclasses.fields(kind)
                hash(made := kind())
            except TypeError as error:
                raise InputError(
                    f"{key}: {name} must be a frozen dataclass with a default for each field "
                    f"({error})."
                ) from error
            object.__setattr__(settings, part, made)


def _leaves(settings: Any, path: str = "") -> Iterator[tuple[str, Any, Any]]:
    """The dotted key, type and value of each setting."""
    hints = typing.get_type_hints(type(settings))
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if dataclasses.is_dataclass(value):
            yield from _leaves(value, f"{path}{field.name}.")
        else:  # a user's rule may declare its file as a plain string
            yield (
                path + field.name,
                Location if field.name == "learned" else hints[field.name],
                value,
            )


def flatten(settings: Any) -> dict[str, Any]:
    """Every setting's value by its dotted key. A function is given as `module:name`."""
    return {key: _name(value) if callable(value) else value for key, _, value in _leaves(settings)}


def _file_hash(location: str) -> str | None:
    path = Path(location).expanduser()
    return f"sha256:{sha256(path)}" if location and path.is_file() else None


def identify(settings: Any) -> dict[str, Any]:
    """`flatten`, with a file's hash in place of its path: it may move, but must not change.

    A named part also has the hash of its class's source, under `PART.code`.
    """
    files = {key: _file_hash(value) for key, hint, value in _leaves(settings) if hint is Location}
    kinds = {part: type(getattr(settings, part)) for part in _named_fields(settings)}
    code = {f"{part}.code": code_digest(x) for part, x in kinds.items() if x is not Unnamed}
    return flatten(settings) | {key: found for key, found in files.items() if found} | code


def describe(value: Any) -> Any:
    """Any frozen dataclass, such as an agent, as JSON that is the same in another process."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        if parts.get("learned"):
            parts["learned_hash"] = _file_hash(str(parts["learned"]))
        return {"type": type(value).__qualname__} | {k: describe(v) for k, v in parts.items()}
    if isinstance(value, partial):
        return describe([value.func, value.args, value.keywords])
    if isinstance(value, Mapping):
        return {str(key): describe(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [describe(item) for item in value]
    if value is None or isinstance(value, str | int | float):
        return value
    return _name(value if callable(value) else type(value))


def imported(name: str) -> Any:
    """What `module:name` names. The working directory is searched last."""
    if "" not in sys.path:
        sys.path.append("")
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"Cannot import {name}: {error}.") from error


def _name(function: Any) -> str:
    module = getattr(function, "__module__", None) or "__main__"  # `exec` leaves a function none
    name = getattr(function, "__name__", type(function).__name__)
    package = module.partition(".")[0]
    exported = getattr(sys.modules.get(package), name, None) is function
    return f"{package if exported else module}:{name}"


def to_toml(settings: Any) -> str:
    return "".join(f"{line}\n" for line in as_assignments(flatten(settings)))


def as_assignments(values: Mapping[str, Any]) -> list[str]:
    return [f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in values.items()]


def override(settings: T, assignments: Iterable[str] = (), file: str | Path | None = None) -> T:
    """Applies a TOML file and, over it, `KEY=VALUE` strings, and checks the result as a whole.

    Args:
        settings: a tree of frozen dataclasses, such as `Settings` or `Training`.
        assignments: `KEY=VALUE` strings. A key is dotted, a value is TOML, and a string needs no
            quotes.
        file: a TOML file. Its key `extends` may name another file to start from.

    Returns:
        A changed copy of `settings`.

    Raises:
        InputError: if a key is unknown or a value is invalid.
    """
    require(not isinstance(assignments, str), "Pass a list of KEY=VALUE strings, not one string.")
    given = [*([] if file is None else _from_file(Path(file))), *map(_assignment, assignments)]
    settings = copy.copy(settings)  # a name decides which other keys there are
    make_named_parts(settings, {each.key: each.value for each in given})
    hints = {key: hint for key, hint, _ in _leaves(settings)}
    return _replace(settings, {each.key: each.checked(hints) for each in given}, "")


def with_defaults(settings: T, usual: Any, instead: Any) -> T:
    """Each setting that is still as in `usual` becomes as in `instead`."""
    now, before = ({key: value for key, _, value in _leaves(x)} for x in (settings, usual))
    changes = {key: value for key, _, value in _leaves(instead) if now[key] == before[key]}
    return _replace(settings, changes, "")


class _Given(NamedTuple):
    """A value as it was written, before its setting's type is known."""

    key: str
    value: Any
    text: str | None = None
    """Of an assignment."""
    file: Path | None = None

    def checked(self, hints: Mapping[str, Any]) -> Any:
        key, value, text, file = self
        if hints.get(key) in (str, Location) and text is not None and not isinstance(value, str):
            value = text
        try:
            value = _checked(key, value, hints)
        except InputError as error:
            raise InputError(f"{file}: {error}" if file else str(error)) from error
        if file and hints[key] is Location and value not in ("", TOY):
            return str(beside.resolve()) if (beside := file.parent / value).exists() else value
        return value


def _assignment(assignment: str) -> _Given:
    key, equals, text = assignment.partition("=")
    require(bool(equals), f"Write a setting as KEY=VALUE, not {assignment!r}.")
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        value = {"True": True, "False": False}.get(text, text)
    return _Given(key.strip(), value, text)


def _from_file(path: Path, via: tuple[Path, ...] = ()) -> list[_Given]:
    """`extends` names another file, whose values hold where this one has none."""

    def dotted(table: dict[str, Any], prefix: str) -> Iterator[_Given]:
        for key, value in table.items():
            if isinstance(value, dict):
                yield from dotted(value, f"{prefix}{key}.")
            else:
                yield _Given(prefix + key, value, file=path)

    text = read_text(path)
    try:
        base = (table := tomllib.loads(text)).pop("extends", "")
        require(isinstance(base, str), "extends must be the name of a file.")
        require(path.resolve() not in via, "it extends itself.")
    except (tomllib.TOMLDecodeError, InputError) as error:
        raise InputError(f"{path}: {error}") from error
    inherited = _from_file(path.parent / base, (*via, path.resolve())) if base else []
    return [*inherited, *dotted(table, "")]


def _replace(settings: Any, values: Mapping[str, Any], path: str) -> Any:
    changes = {}
    for field in dataclasses.fields(settings):
        if dataclasses.is_dataclass(value := getattr(settings, field.name)):
            changes[field.name] = _replace(value, values, f"{path}{field.name}.")
        elif (key := path + field.name) in values:
            changes[field.name] = values[key]
    try:
        return dataclasses.replace(settings, **changes)
    except InputError as error:
        raise InputError(f"{path}{error}") from error


def _checked(key: str, value: Any, hints: Mapping[str, Any]) -> Any:
    if key not in hints:
        misplaced = [known for known in hints if known.split(".")[-1] == key.split(".")[-1]]
        raise unknown("setting", key, hints, misplaced)
    try:
        return _convert(value, hints[key])
    except (ValueError, TypeError, ImportError, AttributeError):
        raise InputError(f"{key} must be {_describe(hints[key])}, not {value!r}.") from None


def _convert(value: Any, hint: Any) -> Any:
    if typing.get_origin(hint) is UnionType:  # its other types are for Python alone
        hint = typing.get_args(hint)[0]
    if typing.get_origin(hint) is not Callable:
        return msgspec.convert(value, _Finite if hint is float else hint)
    if ":" not in value or not callable(function := imported(value)):
        raise TypeError
    return function


def _describe(hint: Any) -> str:
    origin = typing.get_origin(hint)
    if origin is Literal:
        return "one of " + ", ".join(typing.get_args(hint))
    if origin is tuple:
        return f"a list in square brackets, each item {_describe(typing.get_args(hint)[0])}"
    if origin is Callable:
        return "a function that can be imported, written as module:name"
    return {int: "a whole number", float: "a number", bool: "true or false"}.get(hint, '"text"')
