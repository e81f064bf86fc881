"""The folder for what is slow to make and safe to delete. A stored memory's text is never in it."""

import os
from pathlib import Path


def cache_folder() -> Path:
    shared = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("JAXMEM_CACHE") or shared / "jaxmem").expanduser()


def keep_compilations() -> None:
    """Turns on JAX's cache on disk for this process, unless the user has set one up."""
    import jax

    if not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
