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
import numpy as np
import safetensors.numpy

from jaxmem.errors import InputError, require
from jaxmem.host.files import write_bytes
from jaxmem.memory.rule import memory_dtype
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
    tensors: dict[str, Any] = {}
    for field, value in params._asdict().items():
        if isinstance(value, dict):
            tensors |= {f"{field}/{s.layer}/{s.projection}": x for s, x in value.items()}
        else:
            tensors[field] = value
    arrays = {name: np.array(x, order="C") for name, x in tensors.items()}
    metadata = {"jaxmem": json.dumps(_description(rule, model, prefix))}
    write_bytes(path, safetensors.numpy.save(arrays, metadata))


def load_params(path: Path, kind: type[P], rule: Any, model: Decoder, prefix: Tokens) -> P:
    """Refuses another rule's or model's file, and warns of other settings or another prompt."""
    try:
        with safetensors.safe_open(path.expanduser(), "numpy") as file:
            stored = json.loads((file.metadata() or {})["jaxmem"])
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except FileNotFoundError as error:
        raise InputError(f"Cannot read {path}: no such file.") from error
    except (OSError, KeyError, ValueError, safetensors.SafetensorError) as error:
        raise InputError(f"{path} is not a rule.safetensors that `jaxmem train` wrote.") from error
    _check(path, stored, _description(rule, model, prefix))

    fields: dict[str, Any] = {}
    for name, tensor in tensors.items():
        field, *site = name.split("/")
        array = jnp.asarray(tensor, memory_dtype(model))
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
