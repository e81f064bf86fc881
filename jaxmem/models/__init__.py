"""The decoder, its fast weights, and Hugging Face checkpoints."""
