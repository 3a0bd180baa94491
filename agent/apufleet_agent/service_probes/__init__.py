"""Polls of local model servers, which tell whether they are at work."""
