"""Measures the effective rank of fast weights, and prunes heads by it."""
