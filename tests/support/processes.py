"""Looking at other processes, and stopping them for a while."""

import contextlib
import os
import signal
from pathlib import Path


def stat(pid):
    """The fields of /proc/PID/stat after the name: state, parent, process group, and so on."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
    except OSError:
        return None


def is_running(pid):
    fields = stat(pid)
    return bool(fields) and fields[0] != "Z"


def descendants(pid):
    """Those that are running."""
    pids = (int(path.name) for path in Path("/proc").glob("[0-9]*"))
    parents = {each: int(fields[1]) for each in pids if (fields := stat(each)) and fields[0] != "Z"}
    found = {pid}
    while more := {child for child, parent in parents.items() if parent in found} - found:
        found |= more
    return found - {pid}


@contextlib.contextmanager
def stopped(*pids):
    """Those of them that still exist."""
    with contextlib.ExitStack() as stack:
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                stack.callback(_resume, descriptor := os.pidfd_open(pid))
                signal.pidfd_send_signal(descriptor, signal.SIGSTOP)
        yield


def _resume(descriptor):
    with contextlib.suppress(ProcessLookupError):
        signal.pidfd_send_signal(descriptor, signal.SIGCONT)
    os.close(descriptor)


def ancestors(pid):
    found = []
    while pid > 1:
        found.append(pid := int(stat(pid)[1]))
    return found
