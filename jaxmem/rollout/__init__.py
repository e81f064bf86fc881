"""The episode scan, and the agents that configure it."""
