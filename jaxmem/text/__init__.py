"""Tokenizers, chat templates and prompts: where strings become tokens."""
