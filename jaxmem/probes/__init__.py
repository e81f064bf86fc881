"""Measuring how much of a fast weight is in use, and pruning heads by that."""
