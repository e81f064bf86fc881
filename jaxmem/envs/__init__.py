"""Environments: pure `reset` and `step` functions on tokens."""
