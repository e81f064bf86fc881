"""Prefill and constrained decoding inside `jit`."""
