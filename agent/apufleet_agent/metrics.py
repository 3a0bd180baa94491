"""A sample of the host as Prometheus metrics. What was not measured has no series."""

from collections.abc import Iterable, Iterator
from dataclasses import astuple

from prometheus_client.metrics_core import GaugeMetricFamily, Metric

from apufleet import __version__
from apufleet_agent.telemetry.memory import pool_total, pool_used
from apufleet_agent.telemetry.sampler import Sample, Sampler

_HELP = {
    "apu_info": "The GPU's identity.",
    "apu_gpu_busy_ratio": "The share of time that the GPU reports itself busy.",
    "apu_temperature_celsius": "Temperature by sensor.",
    "apu_socket_power_watts": "Power of the whole package, CPU included.",
    "apu_clock_hertz": "Clock frequency.",
    "apu_memory_pool_bytes": "The one memory pool: RAM and the carve-out.",
    "apu_memory_pool_used_bytes": "The part of the pool in use, by CPU and GPU together.",
    "apu_gpu_memory_used_bytes": "Memory held by the GPU. It is part of the pool's use.",
    "apufleet_source_up": "Whether a source of telemetry could be read.",
    "apufleet_agent_info": "The agent's version.",
}

Series = tuple[str, dict[str, str], float | None]


class HostMetrics:
    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler

    def collect(self) -> Iterable[Metric]:
        families: dict[str, Metric] = {}
        for name, labels, value in _series(self._sampler.sample()):
            if value is not None:
                family = families.setdefault(name, GaugeMetricFamily(name, _HELP[name]))
                family.add_sample(name, labels, value)
        return families.values()


def _series(sample: Sample) -> Iterator[Series]:
    yield "apufleet_agent_info", {"version": __version__}, 1
    readings = (value for sensors in sample.sensors.values() for value in astuple(sensors))
    for source, up in (
        ("amdgpu", bool(sample.gpus)),
        ("hwmon", any(value is not None for value in readings)),
        ("memory", bool(sample.memory and sample.host_memory)),
    ):
        yield "apufleet_source_up", {"source": source}, up
    for gpu in sample.gpus:
        pci = {"pci": gpu.pci}
        yield "apu_info", {**pci, "gfx_target": gpu.gfx_target, "name": gpu.name}, 1
        if sensors := sample.sensors.get(gpu.pci):
            yield "apu_gpu_busy_ratio", pci, sensors.busy
            yield "apu_temperature_celsius", {**pci, "sensor": "gfx"}, sensors.temperature
            yield "apu_socket_power_watts", pci, sensors.socket_power
            yield "apu_clock_hertz", {**pci, "clock": "gfx"}, sensors.clock
        if memory := sample.memory.get(gpu.pci):
            yield "apu_gpu_memory_used_bytes", {**pci, "domain": "vram"}, memory.vram_used
            yield "apu_gpu_memory_used_bytes", {**pci, "domain": "gtt"}, memory.gtt_used
            if sample.host_memory and gpu.integrated:
                yield "apu_memory_pool_bytes", pci, pool_total(sample.host_memory, memory)
                yield "apu_memory_pool_used_bytes", pci, pool_used(sample.host_memory, memory)
