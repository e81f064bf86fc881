"""A write rule's parameters as one safetensors file.

Each tensor is named by its path in the pytree, as `field` or `field/layer/projection`.
"""

import dataclasses
import json
import logging
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxmem.data.arrays import by_path, load_arrays, save_arrays
from jaxmem.errors import InputError, require
from jaxmem.models.decoder import Decoder
from jaxmem.models.fast_weights import Site
from jaxmem.settings import AUTO, flatten
from jaxmem.tokens import Tokens

FORMAT = 1
P = TypeVar("P")


def names_file(rule: Any) -> bool:
    """Whether its parameters are those of a `learned` file of the user's."""
    return getattr(rule, "learned", "") not in ("", AUTO)


def _settings(rule: Any, kind: str) -> dict[str, Any]:
    return {name: flatten(rule)[name] for name in getattr(rule, kind, ())}


def _description(rule: Any, model: Decoder, prefix: Tokens) -> dict[str, Any]:
    description = {
        "format": FORMAT,
        "rule": type(rule).__name__.lower(),
        "model": dataclasses.asdict(model.config),
        "settings": _settings(rule, "schedule"),
        "superseded": _settings(rule, "superseded"),
        "prefix": prefix.to_lists()[0],
    }
    return json.loads(json.dumps(description))


def save_params(path: Path, params: Any, rule: Any, model: Decoder, prefix: Tokens) -> None:
    """`rule`, `model` and the prompt's `prefix` say what the parameters were learned for."""
    save_arrays(path, by_path(params), {"jaxmem": json.dumps(_description(rule, model, prefix))})


def _load(path: Path, rule: Any, model: Decoder, prefix: Tokens) -> dict[str, Any]:
    """Refuses another rule's or model's file, and warns of other settings or another prompt."""
    tensors, metadata = load_arrays(path)
    require("jaxmem" in metadata, f"{path} is not a rule.safetensors that `jaxmem train` wrote.")
    stored, wanted = json.loads(metadata["jaxmem"]), _description(rule, model, prefix)
    _check(path, stored, wanted)
    if names_file(rule):
        _require_effect(path, rule, stored.get("superseded"), wanted["superseded"])
    return tensors


def load_like(path: Path, like: P, rule: Any, model: Decoder, prefix: Tokens) -> P:
    """Parameters of the structure, shapes and types of `like`."""
    tensors, wanted = _load(path, rule, model, prefix), by_path(like)
    old, new = ({name: jnp.shape(x) for name, x in t.items()} for t in (tensors, wanted))
    for name in old | new:
        require(
            old.get(name) == new.get(name),
            f"{path} was learned with other settings: its {name} is {old.get(name, 'absent')}, "
            f"not {new.get(name, 'absent')}. The settings.toml beside it has them.",
        )
    leaves = (jnp.asarray(tensors[name], jnp.result_type(x)) for name, x in wanted.items())
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def load_params(path: Path, kind: type[P], rule: Any, model: Decoder, prefix: Tokens) -> P:
    """A `NamedTuple` of arrays and of dictionaries by `Site`, whose sites the file decides."""
    fields: dict[str, Any] = {}
    for name, tensor in _load(path, rule, model, prefix).items():
        field, *site = name.split("/")
        array = jnp.asarray(tensor, model.memory_dtype)
        if site:
            fields.setdefault(field, {})[Site(int(site[0]), site[1])] = array
        else:
            fields[field] = array
    return kind(**fields)


def _require_effect(
    path: Path, rule: Any, began: dict[str, Any] | None, now: dict[str, Any]
) -> None:
    """A setting that the file supersedes must be the default, or what its training began with."""
    for key, value in now.items():
        default = json.loads(json.dumps(getattr(type(rule), key)))
        if value not in (default, (began or {}).get(key)):
            message = f"{key} = {value} has no effect beside learned: {path} takes its place."
            if began is not None:
                raise InputError(f"{message} Leave one of them out.")
            logging.getLogger(__name__).warning(message)  # version 0.1 did not record its start


def _check(path: Path, stored: dict[str, Any], wanted: dict[str, Any]) -> None:
    require(stored["format"] <= FORMAT, f"{path} is from a newer jaxmem. Upgrade to read it.")
    rule = wanted["rule"]
    require(stored["rule"] == rule, f"{path} is for the rule {stored['rule']}, not {rule}.")
    for key, value in stored["model"].items():
        require(
            wanted["model"].get(key) == value,
            f"{path} was learned for another model: its {key} is {value}, "
            f"not {wanted['model'].get(key)}.",
        )
    others = [
        f"{rule}.{key} = {value}"
        for key, value in stored["settings"].items()
        if wanted["settings"].get(key) != value
    ] + ["another prompts.recall"] * (stored["prefix"] != wanted["prefix"])
    if others:
        logging.getLogger(__name__).warning(
            "%s was learned with %s. The settings.toml beside it has all its settings.",
            path,
            " and ".join(others),
        )
