"""Looking at other processes."""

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


def ancestors(pid):
    found = []
    while pid > 1:
        found.append(pid := int(stat(pid)[1]))
    return found
