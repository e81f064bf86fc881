"""Simulated users and dialogue scenarios. All of it works on text, on the host."""
