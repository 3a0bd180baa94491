"""Checks of llama.cpp and of model servers. They need no torch."""
