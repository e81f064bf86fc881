"""A write rule's parameters as one safetensors file.

Parameters are a `NamedTuple` whose fields are arrays, or dictionaries from a `Site` to an array.
The tensors are named `field` and `field/layer/projection`.
"""

import dataclasses
import json
import logging
from pathlib import Path
from typing import Any, TypeVar

import jax.numpy as jnp

from jaxmem.data.arrays import load_arrays, save_arrays
from jaxmem.errors import require
from jaxmem.models.decoder import Decoder
from jaxmem.models.fast_weights import Site
from jaxmem.settings import flatten
from jaxmem.tokens import Tokens

FORMAT = 1
P = TypeVar("P")


def _description(rule: Any, model: Decoder, prefix: Tokens) -> dict[str, Any]:
    description = {
        "format": FORMAT,
        "rule": type(rule).__name__.lower(),
        "model": dataclasses.asdict(model.config),
        "settings": {name: flatten(rule)[name] for name in rule.schedule},
        "prefix": prefix.to_lists()[0],
    }
    return json.loads(json.dumps(description))


def save_params(path: Path, params: Any, rule: Any, model: Decoder, prefix: Tokens) -> None:
    """`rule`, `model` and the prompt's `prefix` say what the parameters were learned for."""
    save_arrays(path, params._asdict(), {"jaxmem": json.dumps(_description(rule, model, prefix))})


def load_params(path: Path, kind: type[P], rule: Any, model: Decoder, prefix: Tokens) -> P:
    """Refuses another rule's or model's file, and warns of other settings or another prompt."""
    tensors, metadata = load_arrays(path)
    require("jaxmem" in metadata, f"{path} is not a rule.safetensors that `jaxmem train` wrote.")
    _check(path, json.loads(metadata["jaxmem"]), _description(rule, model, prefix))

    fields: dict[str, Any] = {}
    for name, tensor in tensors.items():
        field, *site = name.split("/")
        array = jnp.asarray(tensor, model.memory_dtype)
        if site:
            fields.setdefault(field, {})[Site(int(site[0]), site[1])] = array
        else:
            fields[field] = array
    return kind(**fields)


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
