"""How long `apufleet-agent health` takes, from its start to its exit, on a host with a sick GPU."""

import os
import signal
import time

from apufleet_agent.health import state
from apufleet_agent.simulation import SimulatedHost
from tests.support import fleet as programs
from tests.support.waiting import wait_for

RUNS = 10
# About 512 KiB, twice the kernel's usual buffer.
STORM = 5000


def run(fleet, report):
    host = SimulatedHost(fleet.directory / "root")
    agent = fleet.agent("a", fleet.collector(), root=host.root)
    for second in range(STORM):
        host.log(100 + second, "MES failed to respond to msg=REMOVE_QUEUE, and is asked again")
    wait_for(lambda: (s := state.load(agent.state_dir)) and s.faults.unrecovered, "the fault")
    # A read of any of these now blocks for ever, as one can on a hung GPU.
    for path in list((host.root / "sys").rglob("*")):
        if (
            path.name.startswith(("gpu_", "mem_info", "pp_dpm", "temp", "power1"))
            and path.is_file()
        ):
            path.unlink()
            os.mkfifo(path)

    def measure(name):
        seconds = []
        for _ in range(RUNS):
            started = time.monotonic()
            options = ["--state-dir", agent.state_dir, "--root", host.root]
            done = programs.run("apufleet-agent", "health", *options, timeout=10)
            seconds.append(time.monotonic() - started)
            assert done.returncode == 2, done.stdout
        report.add(f"health, {name}, worst of {RUNS}", max(seconds) * 1000, "ms", at_most=1000)

    measure("with the GPU hung")
    agent.process.send_signal(signal.SIGSTOP)
    measure("with the agent frozen too")
    agent.kill()
    measure(f"with no agent and {STORM} log lines")
