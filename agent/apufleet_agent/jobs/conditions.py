"""What a worker is told about its host, which it may be unable to see from its container."""

import time
from typing import Any

from apufleet_agent.telemetry.cpu import busy_share, read_stat
from apufleet_agent.telemetry.memory import job_budget
from apufleet_agent.telemetry.sampler import Sampler

# Twenty clock ticks. The load average would still remember our own previous job.
_CPU_WINDOW = 0.2


def at_rest(sampler: Sampler) -> dict[str, Any]:
    """Telemetry for the probe, to be taken while no worker runs."""
    before = read_stat(sampler.root)
    time.sleep(_CPU_WINDOW)
    cpu_busy = busy_share(before, read_stat(sampler.root))
    gpus = {}
    for pci, sensors in sampler.sample().sensors.items():
        readings = {
            "gpu_busy": (sensors.busy, "1"),
            "temperature": (sensors.temperature, "Cel"),
            "socket_power": (sensors.socket_power, "W"),
            "clock": (sensors.clock, "Hz"),
        }
        gpus[pci] = {name: pair for name, pair in readings.items() if pair[0] is not None}
    return {"cpu_busy": cpu_busy, "gpus": gpus}


def memory_budget(sampler: Sampler) -> dict[str, Any]:
    sample = sampler.sample()
    budget = job_budget(sample.host_memory, list(sample.memory.values()))
    return {
        "gpu_budget": budget.gpu,
        "host_budget": budget.host,
        "gpu_uses_host_memory": budget.gpu_uses_host_memory,
    }
