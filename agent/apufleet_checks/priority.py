"""Puts the worker behind the host's own work. It does so itself, to hold in a container too."""

import contextlib
import os

_NICEST = 19
# Python has no call for ioprio_set. These are its numbers in the kernel's tables.
_IOPRIO_SET = {"x86_64": 251, "aarch64": 30}
_IOPRIO_WHO_PROCESS = 1
_IOPRIO_IDLE = 3 << 13


def be_first_to_die() -> None:
    """If memory runs out, the kernel kills this process and its children before any other."""
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
        file.write("1000")


def lower() -> None:
    """Not SCHED_IDLE: under load, such a process can starve while it holds the GPU's memory."""
    with contextlib.suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, 0, _NICEST)
    # Some Python builds lack ctypes.
    with contextlib.suppress(ImportError, OSError, AttributeError, KeyError):
        import ctypes

        ctypes.CDLL(None).syscall(
            _IOPRIO_SET[os.uname().machine], _IOPRIO_WHO_PROCESS, 0, _IOPRIO_IDLE
        )
