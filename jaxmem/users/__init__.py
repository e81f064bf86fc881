"""Simulated users, and the kinds of scenario that an agent meets them in. All of it is on text."""
