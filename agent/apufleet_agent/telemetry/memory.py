"""The one memory pool that the CPU and an integrated GPU share, and what a job may take of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from apufleet_agent.telemetry.files import parse_table, read_int, read_text
from apufleet_agent.telemetry.gpus import Gpu

# A job leaves this share of RAM free, for the worker's own libraries and for everyone else.
_RESERVE = 0.05


@dataclass(frozen=True)
class HostMemory:
    """/proc/meminfo, in bytes. It leaves out the carve-out, and includes GTT."""

    total: int
    available: int
    mapped: int


@dataclass(frozen=True)
class GpuMemory:
    """The driver's mem_info_* files, in bytes."""

    integrated: bool
    # On an APU, the BIOS carve-out.
    vram_total: int
    vram_used: int
    # Not memory, but a cap on how much RAM the GPU may hold.
    gtt_total: int
    gtt_used: int

    @property
    def allocates_from_gtt(self) -> bool:
        """ROCm uses the larger of the carve-out and GTT, never both."""
        return self.integrated and self.vram_total < self.gtt_total


@dataclass(frozen=True)
class Budget:
    """Bytes that a job may use. None is unknown."""

    gpu: int | None
    host: int | None
    gpu_uses_host_memory: bool


def read_meminfo(root: Path) -> HostMemory | None:
    table = parse_table(read_text(root / "proc/meminfo"))
    if "MemTotal" not in table or "MemAvailable" not in table:
        return None
    return HostMemory(*(table.get(key, 0) * 1024 for key in ("MemTotal", "MemAvailable", "Mapped")))


def read_mem_info(gpu: Gpu) -> GpuMemory | None:
    names = ("vram_total", "vram_used", "gtt_total", "gtt_used")
    read = (read_int(gpu.directory / f"mem_info_{name}") for name in names)
    values = [value for value in read if value is not None]
    return GpuMemory(gpu.integrated, *values) if len(values) == len(names) else None


def pool_total(host: HostMemory, gpu: GpuMemory) -> int:
    return host.total + gpu.vram_total


def pool_used(host: HostMemory, gpu: GpuMemory) -> int:
    """GTT is not added: its pages are already missing from MemAvailable."""
    return host.total - host.available + gpu.vram_used


def job_budget(host: HostMemory | None, gpus: Sequence[GpuMemory]) -> Budget:
    """What fits without pushing anyone's model out, on the fullest GPU."""
    on_host = None
    if host:
        # Mapped files count as available, but may be a model that is in use.
        on_host = max(0, host.available - host.mapped - round(host.total * _RESERVE))
    free = [
        round((gpu.gtt_total if gpu.allocates_from_gtt else gpu.vram_total) * (1 - _RESERVE))
        - (gpu.gtt_used if gpu.allocates_from_gtt else gpu.vram_used)
        for gpu in gpus
    ]
    on_gpu = max(0, min(free)) if free else None
    return Budget(on_gpu, on_host, any(gpu.allocates_from_gtt for gpu in gpus))
