"""The cache folder, which is safe to delete. A stored memory's text is never in it."""

import jax

from jaxmem_kernels.choice import cache_folder as cache_folder


def keep_compilations() -> None:
    """Turns on JAX's cache on disk for this process, unless the user has set one up."""
    if not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
