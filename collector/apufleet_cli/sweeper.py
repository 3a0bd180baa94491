"""Stops a command's daemons, however it ended. Run as a script: sweeper.py DESCRIPTOR [DIRECTORY].

It leads their process group, and removes DIRECTORY. Its stdin closes when the command ends, even by
SIGKILL. Each daemon holds the other end of DESCRIPTOR, which so closes when the last has gone.
"""

import os
import select
import shutil
import signal
import sys

_GRACE_SECONDS = 10


def sweep(daemons: int, *directories: str) -> None:
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    sys.stdin.buffer.read()
    os.killpg(os.getpid(), signal.SIGTERM)
    select.select([daemons], [], [], _GRACE_SECONDS)
    for directory in directories:
        shutil.rmtree(directory, ignore_errors=True)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    sweep(int(sys.argv[1]), *sys.argv[2:])
