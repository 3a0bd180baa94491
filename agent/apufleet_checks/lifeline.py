"""Makes the worker die with the agent, even while it hangs in native code.

A thread could not do this, since a hung call may hold the interpreter's lock, and the kernel's
parent-death signal does not cross a container. So the process forks before torch is imported: the
child does the work, and the parent only waits for the child to end or for stdin to close.
"""

import contextlib
import os
import select
import signal
from typing import NoReturn

from apufleet_checks import priority

# A broken stack does not raise these. People, init systems and the OOM killer do.
FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_PR_SET_PDEATHSIG = 1
# How often the child is looked at where the kernel has no pidfd.
_POLL_MILLISECONDS = 50


def fork_watched(journal: str) -> None:
    """Return in the child only. If signal N ends the child, the parent exits with 128 + N.

    If the agent dies, that is noted in its `journal`, so that no later reboot counts as a crash.
    """
    # A parent that someone has stopped would never see stdin close.
    _on_parent_death(signal.SIGCONT)
    parent = os.getpid()
    child = os.fork()
    if child:
        _watch(child, journal)
    _on_parent_death(signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def _on_parent_death(number: int) -> None:
    # Some Python builds lack ctypes. The agent kills the process group in any case.
    with contextlib.suppress(ImportError, OSError, AttributeError):
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(number))


def _watch(child: int, journal: str) -> NoReturn:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    poller = select.poll()
    # Asks for no POLLIN, so commands stay unread for the child. A closed pipe is always reported.
    poller.register(0, select.POLLRDHUP)
    interval = None
    try:
        poller.register(os.pidfd_open(child), select.POLLIN)
    except (OSError, AttributeError):
        interval = _POLL_MILLISECONDS
    while True:
        if any(descriptor == 0 for descriptor, _ in poller.poll(interval)):
            with contextlib.suppress(OSError):
                os.kill(child, signal.SIGKILL)
                os.write(os.open(journal, os.O_WRONLY | os.O_APPEND), b'\n{"orphaned":true}')
            priority.hurry_own_exit()
            os.killpg(0, signal.SIGKILL)
            # Only reached as a container's first process, whose exit ends all the others.
            os._exit(128 + signal.SIGKILL)
        ended, status = os.waitpid(child, os.WNOHANG)
        if ended:
            code = os.waitstatus_to_exitcode(status)
            os._exit(code if code >= 0 else 128 - code)
