"""Benchmark readers and bundled texts."""
