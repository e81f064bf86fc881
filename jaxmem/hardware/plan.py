"""`plan`: whether a GRPO configuration fits its devices, with no weights and no such device."""

import os
import re
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxmem.data.progress import Report, silent
from jaxmem.errors import InputError, require, unknown
from jaxmem.evaluation.agent_specs import make_specs
from jaxmem.evaluation.resources import memory_limit
from jaxmem.evaluation.sizes import training_bytes
from jaxmem.hardware.programs import collectives, lowered_programs
from jaxmem.hardware.shapes import SHAPES
from jaxmem.models.checkpoint import load_config, resolve_dtype
from jaxmem.models.config import DecoderConfig
from jaxmem.models.mesh import DATA, MODEL, make_mesh
from jaxmem.rollout.agents import Agent
from jaxmem.sampling.sampler import Sampler
from jaxmem.settings import TOY
from jaxmem.training.base import is_fully_sharded
from jaxmem.training.config import Training
from jaxmem.training.groups import played_together, sampling_with
from jaxmem_kernels import using

# Of a GPU, JAX takes three quarters unless it is told otherwise.
_GIGABYTES = {"v4": 32, "v5e": 16, "v5p": 95, "v6e": 32, "a100": 60, "h100": 60, "h200": 105}
# Without these, libtpu asks a cloud's metadata server which TPU this is.
_NO_TPU = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
}


def plan(
    config: Training,
    *,
    topology: str | None = None,
    device: str | None = None,
    writes: int = 8,
    report: Report = silent,
) -> dict[str, Any]:
    """The bytes that a device needs for one step, whether it has them, and what to change.

    Args:
        config: a `grpo` run.
        topology: compile for a TPU slice, as `v5e:16x16`, or for virtual devices, as `cpu:8`.
        device: in its place, estimate from shapes for `mesh.data` × `mesh.model` of these.
        writes: in the longest episode.
        report: is told of progress.

    Returns:
        `fits`, `bytes_per_device`, the device's `limit`, the `method` (compiled or estimated)
        with its details, and `advice`.
    """
    require((topology is None) != (device is None), "Give either --topology or --device.")
    require(config.objective == "grpo", f"plan is for grpo, and not for {config.objective}.")
    require(bool(config.learn.rates), "Nothing to train. Give a rate under learn, as learn.model.")
    require(config.dtype != "int8", "plan is for float32 and bfloat16, and not for int8.")
    require(writes > 0, "--writes must be 1 or more.")
    kind = (topology or device or "").partition(":")[0].lower()
    if kind not in _GIGABYTES and not (topology and kind == "cpu"):
        raise unknown("device", kind, _GIGABYTES)
    if config.dtype == "auto":
        config = replace(config, dtype="float32" if kind == "cpu" else "bfloat16")
    agent, shape = make_specs([config.grpo.agent], False, config)[0].agent, _shape(config.model)
    if topology:
        result = _compiled(config, agent, shape, _mesh(config, topology), writes, report)
    else:
        result = _estimated(config, agent, shape)
    count = result["mesh"][DATA] * result["mesh"][MODEL]
    limit = memory_limit() // count if kind == "cpu" else _GIGABYTES[kind] * 10**9
    needs = [program["bytes_per_device"] for program in result["programs"].values()]
    most = None if None in needs else max(needs)
    fits = most is not None and most <= limit
    advice = [] if fits else _advice(config)
    return {"fits": fits, "bytes_per_device": most, "limit": limit, **result, "advice": advice}


def _shape(model: str) -> DecoderConfig:
    require(model != TOY, "plan needs a real model's shapes, and toy's depend on its data.")
    name = re.sub(r"^(qwen|huggingfacetb)/|-instruct$", "", model.lower())
    return SHAPES.get(name) or load_config(model)


def _mesh(config: Training, topology: str) -> Mesh:
    if virtual := re.fullmatch(r"cpu:([1-9]\d*)", topology):
        try:
            jax.config.update("jax_num_cpu_devices", int(virtual[1]))
        except RuntimeError as error:
            raise InputError(f"Plan for {topology} before any other use of JAX.") from error
        devices = jax.devices("cpu")
    else:
        require(
            bool(re.fullmatch(r"v\w+:\d+(x\d+)+", topology)),
            f"Write a topology as v5e:16x16 or cpu:8, not {topology}. For a GPU, use --device.",
        )
        require(
            find_spec("libtpu") is not None,
            "Compiling for a TPU needs libtpu: install jaxmem's extra `tpu`. Or use --device.",
        )
        from jax.experimental import topologies

        os.environ.update(_NO_TPU)
        jax.config.update("jax_platforms", "cpu")
        try:
            devices = topologies.get_topology_desc(topology, platform="tpu").devices
        except (ValueError, RuntimeError) as error:
            raise InputError(f"libtpu does not know {topology}: {error}") from error
    return make_mesh(config.mesh, devices) or Mesh(np.array([devices[:1]]), (DATA, MODEL))


def _compiled(
    config: Training, agent: Agent, shape: DecoderConfig, mesh: Mesh, writes: int, report: Report
) -> dict[str, Any]:
    explorer, programs = sampling_with(agent, Sampler(config.grpo.temperature)), {}
    report("tracing", 0, 1)
    with using("xla"):  # `auto` would choose for this machine, and not for the one planned for
        each = list(lowered_programs(config, explorer, shape, mesh, writes))
    for done, (name, lowered, held) in enumerate(each):
        report(f"compiling {name}", done, 3)
        programs[name] = _needs(lowered, held)
    return {"method": "compiled", "mesh": dict(mesh.shape), "programs": programs}


def _needs(lowered: Any, held: int) -> dict[str, Any]:
    try:
        compiled = lowered.compile()
    except jax.errors.JaxRuntimeError as error:  # a TPU's compiler refuses what does not fit
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return {"bytes_per_device": None, "refusal": str(error).partition("\n")[0]}
    sizes = compiled.memory_analysis()
    used = sizes.argument_size_in_bytes + sizes.temp_size_in_bytes + sizes.output_size_in_bytes
    return {
        "bytes_per_device": held + used - sizes.alias_size_in_bytes,
        "collectives": collectives(compiled.as_text()),
    }


def _estimated(config: Training, agent: Agent, shape: DecoderConfig) -> dict[str, Any]:
    data, model = config.mesh.data, config.mesh.model
    require(data > 0, "An estimate needs the number of devices: set mesh.data.")
    needs = training_bytes(
        agent,
        shape,
        resolve_dtype(config.dtype).itemsize,
        (data, model),
        rollouts=config.episode_batch if data * model > 1 else played_together(config, None),
        replayed=config.micro_batch,
        remat=config.grpo.remat,
        masters=bool(config.learn.model),
        fully_sharded=is_fully_sharded(config),
    )
    programs = {name: {"bytes_per_device": size} for name, size in needs.items()}
    return {"method": "estimated", "mesh": {DATA: data, MODEL: model}, "programs": programs}


def _advice(config: Training) -> list[str]:
    changes = {
        "Set micro_batch = 1.": config.micro_batch > 1,
        "Set episode_batch = 1.": config.episode_batch > 1,
        "Set grpo.remat = true.": not config.grpo.remat,
        "Set dtype = bfloat16.": config.dtype == "float32",
        "Raise mesh.model, up to the devices of one host.": True,
        "Raise mesh.data, or train learn.adapter in place of learn.model.": config.learn.model,
        "Set adapter.top_layers.": config.learn.adapter and not config.adapter.top_layers,
        "Lower context_budget and span_tokens.": True,
    }
    return [change for change, applies in changes.items() if applies]
