"""A memory as an assistant: a conversation, an OpenAI-compatible endpoint, and MCP."""
