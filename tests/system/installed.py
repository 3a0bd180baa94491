"""apufleet as install.sh leaves it on the machine, watching a simulated GPU."""

import contextlib
import json

from apufleet_agent.simulation import SimulatedHost

VENV = "/home/alice/venvs/rocm"
SIMULATED = "/srv/simulated"
CONFIG = f"""
collector = "localhost"
name = "halo"
python = "{VENV}/bin/python"
device = "cpu"
root = "{SIMULATED}"
settle = "1s"
idle.aftermath = "0"
checks.wait = {{ file = "/etc/apufleet/wait.py", summary = "Runs until it is stopped." }}
"""
WAIT = """
import pathlib, time
from apufleet_checks.cases import Case

def wait(trial):
    pathlib.Path("/proc/self/comm").write_text("waiting")
    for _ in range(3000):
        trial.beat()
        time.sleep(0.1)

def cases(plan):
    yield Case("long", wait)
"""


class Installed:
    def __init__(self, machine):
        self.machine = machine
        self.host = SimulatedHost(machine.directory / "simulated")
        machine.write("/etc/apufleet/wait.py", WAIT)

    def configure(self, more=""):
        self.machine.write("/etc/apufleet/agent.toml", CONFIG + more)
        self.machine.run("systemctl reset-failed; systemctl restart apufleet-agent")
        self.wait_for_connection()

    def wait_for_connection(self):
        self.machine.wait_until("apufleet-agent status | grep 'connected to localhost'")

    def ask(self, command):
        return json.loads(self.machine.run(f"apufleet {command} --json 2>/dev/null", status=None))

    def outcome(self, arguments):
        """A job that has run at once, to its end."""
        (job,) = self.ask(f"submit {arguments} --host halo --now --wait")
        return job

    @contextlib.contextmanager
    def waiting_job(self, arguments=""):
        (job,) = self.ask(f"submit wait --host halo {arguments}")
        try:
            yield job["id"]
        finally:
            self.machine.run(f"apufleet cancel {job['id']}")
            self.wait_for_no_worker()

    def worker(self):
        return int(self.machine.wait_until("pgrep -x waiting"))

    def wait_for_no_worker(self):
        self.machine.wait_until("! pgrep -x waiting")

    @contextlib.contextmanager
    def gpu_client(self, pid, name="python"):
        self.host.add_process(pid, name, kfd=True)
        try:
            yield
        finally:
            self.host.remove_process(pid)

    @contextlib.contextmanager
    def dead_gpu(self):
        """Until the simulated host has been rebooted."""
        self.host.log(100, "GPU reset begin!", "GPU reset(1) failed")
        try:
            self.machine.wait_until("apufleet-agent health | grep CRITICAL")
            yield
        finally:
            self.host.reboot()
            self.host = SimulatedHost(self.host.root)
            self.configure()

    def wait_for_weight(self, weight):
        show = "systemctl show --value --property=CPUWeight apufleet.slice"
        self.machine.wait_until(f"{show} | grep -Fx '{weight or '[not set]'}'")
