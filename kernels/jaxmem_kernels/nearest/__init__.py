"""The search of a bank for the keys that are nearest to each query."""
