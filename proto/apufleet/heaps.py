"""Keeping a daemon's memory down."""

import ctypes

_M_ARENA_MAX = -8


def share_heaps() -> None:
    """glibc gives each thread a heap, which stays as large as that thread's worst moment."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, 2)
