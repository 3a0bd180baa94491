"""Kept apart from `cases`, which leads to torch, since the agent catches it too."""


class Untestable(Exception):
    """Nothing can be said about the stack."""
