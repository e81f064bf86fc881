"""The trainer: objectives, data, the update step, and a run that can resume."""
