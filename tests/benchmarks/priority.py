"""The share of a contested core that a real agent's worker takes, and how soon it leaves it."""

import contextlib
import os
import re
import socket
import subprocess
import threading
import time
from pathlib import Path

from apufleet_agent.runtimes import cpu_slice
from tests.benchmarks.figures import cpu_seconds
from tests.benchmarks.giving_way import seconds_until
from tests.support.crowding import NEWCOMER, Crowded
from tests.support.processes import is_running
from tests.support.programs import ROOT
from tests.support.waiting import wait_for

SECONDS = 4
CORE = {max(os.sched_getaffinity(0))}
SPIN = "lambda: (mark(), all(iter(lambda: True, False)))"


@contextlib.contextmanager
def rival():
    """Someone's work, in a session of its own."""
    with subprocess.Popen(["sh", "-c", "while :; do :; done"], start_new_session=True) as process:
        try:
            os.sched_setaffinity(process.pid, CORE)
            yield process.pid
        finally:
            process.kill()


def share(worker, other):
    os.sched_setaffinity(worker, CORE)
    before = cpu_seconds(worker), cpu_seconds(other)
    time.sleep(SECONDS)
    ours, theirs = cpu_seconds(worker) - before[0], cpu_seconds(other) - before[1]
    return 100 * ours / (ours + theirs)


def cpu_cgroups():
    """The top of the cpu controller's tree, a group's file for its weight, and the usual weight."""
    top = Path("/sys/fs/cgroup")
    if os.access(top / "cpu/cpu.shares", os.W_OK):
        return top / "cpu", "cpu.shares", 1024
    control = top / "cgroup.subtree_control"
    if os.access(control, os.W_OK) and "cpu" in control.read_text().split():
        return top, "cpu.weight", 100
    return None


@contextlib.contextmanager
def in_slice(name, pid):
    """Keep a process in a cgroup like a slice's, and yield a function that sets its weight."""
    top, file, usual = cpu_cgroups()
    (group := top / f"apufleet-bench-{os.getpid()}-{name}").mkdir()
    try:
        (group / "cgroup.procs").write_text(str(pid))
        yield lambda weight: (group / file).write_text(str(weight * usual // 100))
    finally:
        while pids := (group / "cgroup.procs").read_text().split():
            with contextlib.suppress(ProcessLookupError):
                (top / "cgroup.procs").write_text(pids[0])
        group.rmdir()


@contextlib.contextmanager
def background_unit(path, weigh):
    """Do what that unit has systemd do."""
    unit = (ROOT / "deploy/systemd/apufleet-background@.service").read_text()
    low = int(re.search(r"weigh (\d+)", unit)[1])

    def serve():
        with contextlib.suppress(OSError):
            while True:
                with listener.accept()[0] as connection:
                    weigh(low)
                    connection.recv(1)
                    weigh(100)

    with socket.create_server(str(path), family=socket.AF_UNIX) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield


def measure(it, report, where, *, now=False, low=False, slices=False):
    job = it.submit(now=now)
    # On a busy machine, a low worker is slow to import torch.
    wait_for(it.python.reached, "the worker", timeout=600)
    worker = it.at_gate()
    with rival() as other, in_slice("user", other) if slices else contextlib.nullcontext():
        most = 3 if low else None
        report.add(f"share of a contested core, {where}", share(worker, other), "%", at_most=most)
        if low:
            assert is_running(worker), "the worker gave way early; is this machine busy?"
            it.host.add_process(NEWCOMER, "python", kfd=True)
            seconds = seconds_until(lambda: not is_running(worker))
            report.add(f"worker gone from that core, {where}", seconds * 1000, "ms", at_most=1000)
    it.client.cancel(job.id)
    it.client.wait(job)
    if low:
        it.host.remove_process(NEWCOMER)


def run(fleet, report):
    path = fleet.directory / "background.sock"
    env = {cpu_slice.SOCKET_VARIABLE: str(path)}
    with Crowded(fleet, fleet.directory, real_torch=True, gate=SPIN, env=env) as it:
        measure(it, report, "with --now", now=True)
        measure(it, report, "under autogroup", low=True)
        if not cpu_cgroups():
            print("  The slice is not measured: that needs root and the cpu controller.")
            return
        with in_slice("ours", it.agent.process.pid) as weigh:
            measure(it, report, "in a slice of the usual weight", slices=True)
            with background_unit(path, weigh):
                measure(it, report, "in the lowered slice", low=True, slices=True)
