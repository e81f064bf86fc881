"""A stored memory: learn, chat, ask, forget, export."""
