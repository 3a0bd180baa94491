"""The one memory pool that the CPU and an integrated GPU share, and what a job may take of it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from apufleet_agent.telemetry.files import read_int, read_text
from apufleet_agent.telemetry.gpus import Gpu

# A job leaves this share of RAM free, for the worker's own libraries and for everyone else.
_RESERVE = 0.05
_PAGE = 4096
_MEMINFO_LINE = re.compile(r"\n(MemTotal|MemAvailable|Mapped|GPUReclaim):\s+([0-9]{1,20}) kB")
_MEM_INFO = ("vram_total", "vram_used", "gtt_total", "gtt_used")


@dataclass(frozen=True)
class HostMemory:
    """/proc/meminfo, in bytes. It leaves out the carve-out, and includes GTT."""

    total: int
    available: int
    mapped: int
    # Freed GPU pages that TTM keeps for reuse. They count as neither GTT nor available. Kernels
    # before 7.1 do not say.
    gpu_reclaimable: int | None = None


@dataclass(frozen=True)
class Ttm:
    """The kernel's limit on the RAM that all GPUs together may hold."""

    # "ttm", or "amdttm" with AMD's DKMS driver.
    module: str
    limit: int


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


def read_meminfo(root: Path) -> dict[str, int]:
    return _meminfo_sizes(read_text(f"{root}/proc/meminfo"))


def _meminfo_sizes(text: str) -> dict[str, int]:
    # The unit is part of the pattern, so that a line cut short does not pass for a small number.
    return {key: int(kib) * 1024 for key, kib in _MEMINFO_LINE.findall(f"\n{text}")}


def parse_meminfo(text: str) -> HostMemory | None:
    return whole_meminfo(_meminfo_sizes(text))


def whole_meminfo(size: Mapping[str, int]) -> HostMemory | None:
    total, available = size.get("MemTotal"), size.get("MemAvailable")
    if not total or available is None or available > total:
        return None
    # The kernel's count has been seen above MemTotal. It can only be part of what is in use.
    reclaimable = min(size["GPUReclaim"], total - available) if "GPUReclaim" in size else None
    return HostMemory(total, available, size.get("Mapped", 0), reclaimable)


def read_ttm(root: Path) -> Ttm | None:
    # With both loaded, amdgpu uses amdttm, and ttm serves some other driver.
    for module in ("amdttm", "ttm"):
        if (pages := read_int(f"{root}/sys/module/{module}/parameters/pages_limit") or 0) > 0:
            return Ttm(module, pages * _PAGE)
    return None


def read_mem_info(gpu: Gpu) -> dict[str, int]:
    """Return those of the driver's mem_info files that can be read, by GpuMemory's names."""
    read = {name: read_int(f"{gpu.directory}/mem_info_{name}") for name in _MEM_INFO}
    return {name: value for name, value in read.items() if value is not None and value >= 0}


def whole_mem_info(gpu: Gpu, sizes: Mapping[str, int]) -> GpuMemory | None:
    return None if absent_mem_info(sizes) else GpuMemory(gpu.integrated, **sizes)


def absent_mem_info(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"mem_info_{name}" for name in _MEM_INFO if name not in sizes)


def pool_total(host: HostMemory, gpu: GpuMemory) -> int:
    return host.total + gpu.vram_total


def pool_used(host: HostMemory, gpu: GpuMemory) -> int:
    """Return the pool's bytes in use. GTT is not added: MemAvailable already lacks its pages."""
    return host.total - host.available + gpu.vram_used


def ceiling(host: HostMemory, gpu: GpuMemory) -> int:
    """The most that the GPU could hold. The GTT limit can be set above the RAM there is."""
    return gpu.vram_total + (min(gpu.gtt_total, host.total) if gpu.integrated else 0)


def headroom(host: HostMemory, gpu: GpuMemory) -> int:
    """What the GPU could still take, with no reserve."""
    in_ram = min(gpu.gtt_total - gpu.gtt_used, host.available + (host.gpu_reclaimable or 0))
    return max(gpu.vram_total - gpu.vram_used, 0) + (max(in_ram, 0) if gpu.integrated else 0)


def job_budget(host: HostMemory | None, gpus: Sequence[GpuMemory]) -> Budget:
    """Work out what fits on the fullest GPU without pushing anyone's model out."""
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
