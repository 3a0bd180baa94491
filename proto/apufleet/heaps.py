"""Keeping a daemon's memory down."""

import ctypes
import functools

_M_MMAP_THRESHOLD, _M_ARENA_MAX = -3, -8
_GRPC_READ_BUFFER = 64 << 10


def share_heaps() -> None:
    """glibc gives each thread a heap, which stays as large as that thread's worst moment."""
    _set(_M_ARENA_MAX, 2)


@functools.cache
def map_read_buffers() -> None:
    """Give each large block fresh pages from now on, which take no memory until they are written.

    After a large message, gRPC keeps about 1 MiB of empty read buffers for that connection. This
    makes every large allocation slower, so it is only for when such messages come.
    """
    _set(_M_MMAP_THRESHOLD, _GRPC_READ_BUFFER)


def _set(option: int, value: int) -> None:
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(option, value)
