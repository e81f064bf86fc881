"""θ₀ during training: float32 master weights or an adapter, over a model in the compute type."""

import jax
from flax import struct
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxmem.evaluation.agent_specs import make_specs
from jaxmem.memory.gated import Gated
from jaxmem.memory.sgd import Sgd
from jaxmem.models.adapter import Adapter
from jaxmem.models.checkpoint import resolve_dtype
from jaxmem.models.decoder import Decoder
from jaxmem.training.config import Training
from jaxmem.training.objective import Arrays


class BaseModel(struct.PyTreeNode):
    """The initial model, with the settings of any adapter."""

    model: Decoder
    """As it starts, in the type that products are computed in."""
    adapter: Adapter = struct.field(pytree_node=False)

    def current(self, arrays: Arrays) -> Decoder:
        """θ₀ as it is now, in the same type. Its gradient reaches the arrays in float32."""
        if "model" in arrays:
            return jax.tree.map(lambda x, like: x.astype(like.dtype), arrays["model"], self.model)
        if "adapter" in arrays:
            return self.adapter.merged(self.model, arrays["adapter"], arrays["adapter_start"])
        return self.model


def is_fully_sharded(config: Training) -> bool:
    """Whether θ₀ and its reference stay sharded over `data` in an update.

    The rows of the mesh must then take the same branches, which another write rule may not see to.
    """
    if config.objective != "grpo" or not config.learn.model:
        return False
    # XLA's CPU runtime may start two loops' collectives in either order, which Gloo then mixes up.
    if jax.default_backend() == "cpu" and jax.process_count() > 1:
        return False
    rule = make_specs([config.grpo.agent], False, config)[0].agent.reading.rule
    return rule is None or type(rule) in (Sgd, Gated)


def narrowed(arrays: Arrays, dtype: DTypeLike) -> Arrays:
    """Casts any master weights to the compute type, which halves what a mesh has to gather."""
    weights = {name: x for name, x in arrays.items() if name == "model"}
    return arrays | jax.tree.map(lambda x: x.astype(dtype), weights)


def make_base(config: Training, master: Decoder) -> BaseModel:
    model = master
    if config.dtype != "int8":
        model = narrowed({"model": master}, resolve_dtype(config.dtype))["model"]
    if config.learn.adapter:  # or every step would copy a scanned model to cut it there
        model = model.cut_at(config.adapter.first_layer(model))
    return BaseModel(model, config.adapter)


def starting_arrays(config: Training, master: Decoder, key: Array) -> tuple[Arrays, Arrays]:
    """What is trained of θ₀, and what is kept beside it."""
    if config.learn.adapter:
        factors = config.adapter.init(master, key)
        return {"adapter": factors}, {"adapter_start": factors}
    return {"model": master} if config.learn.model else {}, {}
