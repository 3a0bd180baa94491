"""Puts the worker behind the host's own work. It does so itself, to hold in a container too."""

import contextlib
import os
import time

_NICEST = 19
# Python has no call for ioprio_set. These are its numbers in the kernel's tables.
_IOPRIO_SET = {"x86_64": 251, "aarch64": 30}
_IOPRIO_WHO_PROCESS = 1
_IOPRIO_IDLE = 3 << 13
# The kernel takes one change to an autogroup in 0.1 s, from all unprivileged processes together.
_AUTOGROUP_TRIES, _AUTOGROUP_PAUSE = 20, 0.05


def be_first_to_die() -> None:
    """If memory runs out, the kernel kills this process and its children before any other."""
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
        file.write("1000")


def lower() -> None:
    """Not SCHED_IDLE: under load, such a process can starve while it holds the GPU's memory."""
    with contextlib.suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, 0, _NICEST)
    _insist_on_session_nice(_NICEST)
    # Some Python builds lack ctypes.
    with contextlib.suppress(ImportError, OSError, AttributeError, KeyError):
        import ctypes

        ctypes.CDLL(None).syscall(
            _IOPRIO_SET[os.uname().machine], _IOPRIO_WHO_PROCESS, 0, _IOPRIO_IDLE
        )


def hurry_exit(pid: int) -> None:
    """Give a worker's session its usual share again, since freeing its memory takes CPU time."""
    _set_session_nice(pid, 0)


def hurry_own_exit() -> None:
    """As `hurry_exit`, for this session, and wait if the kernel puts the change off."""
    _insist_on_session_nice(0)


def _insist_on_session_nice(nice: int) -> None:
    for _ in range(_AUTOGROUP_TRIES):
        if _set_session_nice("self", nice):
            break
        time.sleep(_AUTOGROUP_PAUSE)


def _set_session_nice(pid: int | str, nice: int) -> bool:
    """Under autogroup, sessions share a core by this value, and a worker has a session of its own.

    A process's own nice value counts only within its session: see sched(7). False means try again.
    """
    try:
        with open(f"/proc/{pid}/autogroup", "w") as file:
            file.write(str(nice))
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True
