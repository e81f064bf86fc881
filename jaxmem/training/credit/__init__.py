"""Which tokens of a rollout earned its reward. Each method is a pure function of one group."""
