"""The low-rank operations, a bank's search and the gated delta rule, written against jax alone."""

from jaxmem_kernels.choice import using
from jaxmem_kernels.delta.rule import delta_states, gated_delta_rule
from jaxmem_kernels.low_rank import low_rank_projection, low_rank_update
from jaxmem_kernels.nearest.search import nearest_keys
from jaxmem_kernels.reference import projection

__all__ = [
    "delta_states",
    "gated_delta_rule",
    "low_rank_projection",
    "low_rank_update",
    "nearest_keys",
    "projection",
    "using",
]
