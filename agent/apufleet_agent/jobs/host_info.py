"""What a worker is told about its host, which it may be unable to see from its container."""

import time
from typing import Any

from apufleet_agent.telemetry.chips import read_chip
from apufleet_agent.telemetry.cpu import busy_share, read_stat
from apufleet_agent.telemetry.gpus import has_gpu
from apufleet_agent.telemetry.memory import job_budget
from apufleet_agent.telemetry.sampler import Sampler

# Twenty clock ticks. The load average would still remember our own previous job.
_CPU_WINDOW = 0.2


def hardware(sampler: Sampler) -> dict[str, Any]:
    """Read what a benchmark needs to give its shares of the peak and of the memory pool."""
    sample = sampler.sample()
    chips = {}
    for gpu in sample.gpus:
        chip = read_chip(gpu)
        facts = {
            "gfx_target": gpu.gfx_target,
            "compute_units": chip.compute_units,
            "max_clock_hertz": (chip.max_clock_megahertz or 0) * 10**6,
            "memory_clock_hertz": (chip.memory_clock_megahertz or 0) * 10**6,
            "memory_bus_bits": chip.memory_bus_bits,
        }
        chips[gpu.pci] = {name: value for name, value in facts.items() if value}
    carve_outs = [sample.memory.get(gpu.pci) for gpu in sample.gpus if gpu.integrated]
    found = {"chips": chips, "has_gpu": has_gpu(sampler.root)}
    if not sample.host_memory or not all(carve_outs):
        return found
    pool = sample.host_memory.total + sum(each.vram_total for each in carve_outs if each)
    return found | {"pool_bytes": pool}


def at_rest(sampler: Sampler) -> dict[str, Any]:
    """Read the sensors for a check that examines the host. No worker may be running."""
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
