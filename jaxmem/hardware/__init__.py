"""Benchmarks against the device's own ceilings."""
