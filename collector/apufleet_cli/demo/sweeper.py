"""Clears up after the demo, however it ended. Run as a script: sweeper.py DIRECTORY DESCRIPTOR.

It leads the process group of the demo's daemons. Its stdin closes when the demo ends, even by
SIGKILL. Each daemon holds the other end of DESCRIPTOR, which so closes when the last has gone.
"""

import os
import select
import shutil
import signal
import sys

_GRACE_SECONDS = 10


def sweep(directory: str, daemons: int) -> None:
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    sys.stdin.buffer.read()
    os.killpg(os.getpid(), signal.SIGTERM)
    select.select([daemons], [], [], _GRACE_SECONDS)
    shutil.rmtree(directory, ignore_errors=True)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    sweep(sys.argv[1], int(sys.argv[2]))
