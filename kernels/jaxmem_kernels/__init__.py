"""The low-rank operations of jaxmem, written against jax alone."""

from jaxmem_kernels.choice import using
from jaxmem_kernels.low_rank import low_rank_projection, low_rank_update
from jaxmem_kernels.reference import projection

__all__ = ["low_rank_projection", "low_rank_update", "projection", "using"]
