"""One sample of everything that the agent reads from the host."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from apufleet_agent.telemetry.gpus import Gpu, find_gpus
from apufleet_agent.telemetry.hwmon import Sensors, read_sensors
from apufleet_agent.telemetry.memory import GpuMemory, HostMemory, read_mem_info, read_meminfo
from apufleet_agent.telemetry.sources import Source


@dataclass(frozen=True)
class Sample:
    gpus: Sequence[Gpu]
    host_memory: HostMemory | None
    # By PCI address.
    sensors: Mapping[str, Sensors]
    memory: Mapping[str, GpuMemory]


class Sampler:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._sensors = Source(
            "hwmon", lambda: {gpu.pci: read_sensors(gpu) for gpu in find_gpus(root)}
        )

    def sample(self) -> Sample:
        sensors = self._sensors.start()
        gpus = find_gpus(self.root)
        memory = {gpu.pci: info for gpu in gpus if (info := read_mem_info(gpu))}
        return Sample(gpus, read_meminfo(self.root), sensors.value() or {}, memory)
