"""Checks of a server that is already running: Ollama, or one with OpenAI's API."""
