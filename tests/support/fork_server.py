"""Starts our programs by forking a process that has done their slow imports already.

Importing is most of what a collector or a command costs in a test. A forked one is still a process
of its own, which runs the real entry point and takes real signals. The tests of installing, of the
demo and of chaos start theirs afresh.
"""

import atexit
import contextlib
import functools
import gc
import importlib
import json
import os
import select
import signal
import socket
import subprocess
import sys

_SHARED = ["apufleet.options", "apufleet.printing.jobs", "apufleet.printing.progress"]
# For each program: the module with its `main`, which is imported after the fork, and what before.
PROGRAMS = {
    "apufleet": ("apufleet_cli.main", [*_SHARED, "apufleet.client"]),
    # None of the agent's own modules, one of which draws the token that marks its workers.
    "apufleet-agent": (
        "apufleet_agent.main",
        [*_SHARED, "apufleet.v1.agent_pb2_grpc", "asyncio", "prometheus_client"],
    ),
    "apufleet-collector": (
        "apufleet_collector.main",
        ["apufleet.options", "alembic.command", "apufleet_collector.server"],
    ),
}


class Forked:
    """The part of subprocess.Popen that the tests use. `stdout` and `stderr` are files."""

    def __init__(self, program, arguments, env, stdout, stderr):
        self.args, self.returncode = [program, *arguments], None
        request = json.dumps([self.args, env, os.getcwd()]).encode()
        self._reports, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            files = [each.fileno() for each in (stdout, stderr, theirs)]
            socket.send_fds(_server(program), [request], files)
        self.pid = int(self._reports.recv(32))

    def poll(self, timeout=0):
        if self.returncode is None:
            (reports := select.poll()).register(self._reports, select.POLLIN)
            if reports.poll(timeout and timeout * 1000):
                with self._reports:
                    self.returncode = int(self._reports.recv(32))
        return self.returncode

    def wait(self, timeout=None):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)


@functools.cache
def _server(program):
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        command = [sys.executable, "-P", __file__, program]
        process = subprocess.Popen(command, stdin=theirs, stdout=subprocess.DEVNULL)
    atexit.register(process.wait)
    atexit.register(ours.close)
    return ours


def _serve():
    """Return only in a new process, which is ready to be the program."""
    requests = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    while True:
        request, files, *_ = socket.recv_fds(requests, 1 << 20, 3)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        if not request:
            os._exit(0)
        if not os.fork():
            break
        for file in files:
            os.close(file)
    requests.close()
    stdout, stderr, reports = files
    if pid := os.fork():
        # Only a parent can learn the exit status.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        with contextlib.suppress(OSError):
            os.write(reports, b"%d" % pid)
            os.write(reports, b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os._exit(0)
    os.dup2(stdout, 1)
    os.dup2(stderr, 2)
    for file in files:
        os.close(file)
    sys.argv, env, directory = json.loads(request)
    os.environ.clear()
    os.environ.update(env)
    os.chdir(directory)


if __name__ == "__main__":
    entry_point, slow_imports = PROGRAMS[sys.argv[1]]
    for name in slow_imports:
        importlib.import_module(name)
    gc.freeze()
    _serve()
    sys.exit(importlib.import_module(entry_point).main())
