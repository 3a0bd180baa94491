"""Keeps the daemon's capabilities and secrets from the programs that it starts.

The daemon needs its capabilities itself, and no Python may run between fork and exec beside gRPC.
So a privileged daemon starts each program through a bare interpreter, which drops them and execs.
"""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from apufleet_agent.telemetry.processes import read_process_stat

# The status, and the first words on stderr, of a program that could not be executed.
_NOT_RUN, _NOT_RUN_WORDS = 127, "cannot run "
_PR_SET_DUMPABLE = 4
# Root regains its capabilities at each exec, unless no_new_privs (38) is set. Other users do not
# get that flag, since rootless Podman needs the setuid newuidmap. Emptying the permitted set
# (capset, version 3) empties the ambient one too. Python ignores two signals, which exec hands on.
_DROP = f"""\
import ctypes, os, sys, _signal
libc, word = ctypes.CDLL(None, use_errno=True), ctypes.c_ulong
try:
    failed = 0 in os.getresuid() and libc.prctl(38, word(1), word(0), word(0), word(0))
    if failed or libc.capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()):
        raise OSError(0, "its capabilities cannot be dropped: " + os.strerror(ctypes.get_errno()))
    for number in (_signal.SIGPIPE, _signal.SIGXFSZ):
        _signal.signal(number, _signal.SIG_DFL)
    os.execvp(sys.argv[1], sys.argv[1:])
except OSError as error:
    print(f"{_NOT_RUN_WORDS}{{sys.argv[1]}}: {{error.strerror}}", file=sys.stderr)
    sys.exit({_NOT_RUN})
"""
_prefix: list[str] = []


def withhold(secrets: Sequence[str]) -> None:
    """Hide the secrets and arrange to drop capabilities. Call it once, before any thread."""
    import ctypes

    if 0 in os.getresuid() or _has_capabilities():
        _prefix[:] = [sys.executable, "-I", "-S", "-c", _DROP]
    for name, value in list(os.environ.items()):
        if any(secret in value for secret in secrets):
            del os.environ[name]
    # /proc/PID/cmdline and environ show this memory.
    stat = read_process_stat("self")
    assert stat, "/proc/self/stat cannot be read"
    for start, end in (stat.arguments, stat.environment):
        text = ctypes.string_at(start, end - start) if start else b""
        for secret in map(str.encode, secrets):
            text = text.replace(secret, b"x" * len(secret))
        ctypes.memmove(start, text, len(text))
    # Closes this process's memory, environment and descriptors to others of the same user.
    ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, ctypes.c_ulong(0))


def unprivileged(command: Sequence[str]) -> list[str]:
    return [*_prefix, *command]


def children_are_confined() -> bool:
    """Whether `unprivileged` commands run with no_new_privs: ours for root, or a unit's."""
    ours = bool(_prefix) and 0 in os.getresuid()
    return ours or b"NoNewPrivs:\t1" in Path("/proc/self/status").read_bytes()


def was_not_run(status: int | None, stderr: str) -> bool:
    """Whether an `unprivileged` command failed before its exec. If so, `stderr` says why."""
    return status == _NOT_RUN and stderr.startswith(_NOT_RUN_WORDS)


def _has_capabilities() -> bool:
    lines = Path("/proc/self/status").read_bytes().splitlines()
    return any(int(line[7:], 16) for line in lines if line.startswith((b"CapPrm:", b"CapInh:")))
