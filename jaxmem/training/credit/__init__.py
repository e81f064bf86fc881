"""Credit assignment to a rollout's tokens. Each method is a pure function of one group."""
