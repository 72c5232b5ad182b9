"""The HTTP server, with SGLang-compatible and OpenAI-compatible routes."""
