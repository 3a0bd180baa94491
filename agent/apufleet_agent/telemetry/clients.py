"""The processes that use a GPU, from DRM's fdinfo and /sys/class/kfd/kfd/proc."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from apufleet_agent.telemetry.descriptors import DescriptorIndex
from apufleet_agent.telemetry.fdinfo import DrmClient, parse_fdinfo
from apufleet_agent.telemetry.files import list_dir, read_bytes, read_int
from apufleet_agent.telemetry.gpus import Gpu

# Bounds the number of series. The rest are added up under OTHERS.
MAX_NAMES = 32
# Both are longer than the 15 bytes that a process's own name can have.
OTHERS = "(other processes)"
UNKNOWN = "(unknown process)"
# These open a display for the compositor and keep a copy of the descriptor.
_BROKERS = ("systemd", "systemd-logind", "elogind", "seatd")
# A name that has been gone this long gives up its place among the counters to a new one.
_FORGET_SECONDS = 3600
_CLIENTS_REMEMBERED = 4096


@dataclass(frozen=True)
class Process:
    pid: int
    name: str
    # Whether it has opened ROCm's device. That does not mean that it is working.
    uses_kfd: bool
    # Bytes by PCI address and domain, "vram" or "gtt".
    memory: Mapping[tuple[str, str], int]
    # The DRM clients that are counted as its own.
    drm: Sequence[DrmClient]


@dataclass(frozen=True)
class Clients:
    processes: Sequence[Process]
    # Processes whose descriptors could not be examined.
    hidden: int
    # By PCI address, process name and engine. These never fall.
    engine_seconds: Mapping[tuple[str, str, str], float]

    def memory_by_name(self, pci: str) -> dict[str, int]:
        """Return bytes by process name: the largest first, and at most MAX_NAMES before OTHERS."""
        held: Counter[str] = Counter()
        for process in self.processes:
            for (where, _), size in process.memory.items():
                if where == pci:
                    held[process.name] += size
        ranked = held.most_common()
        rest = {OTHERS: sum(size for _, size in ranked[MAX_NAMES:])} if ranked[MAX_NAMES:] else {}
        return dict(ranked[:MAX_NAMES]) | rest


class ClientReader:
    def __init__(self, root: Path) -> None:
        # Whether to spend more on finding new clients soon.
        self.eager = False
        self._proc = f"{root}/proc"
        self._kfd = f"{root}/sys/class/kfd/kfd/proc"
        self._index = DescriptorIndex(root)
        self._engine_time = EngineTime()

    def read(self, gpus: Sequence[Gpu]) -> Clients | None:
        kfd = {int(name) for name in list_dir(self._kfd) if name.isascii() and name.isdigit()}
        if not self._index.update(kfd, self.eager):
            return None
        names = {pid: self._name(pid) for pid in kfd | self._index.descriptors.keys()}
        counted: set[tuple[str, str]] = set()
        processes = []
        # A client that several processes share goes to the likeliest to be its user.
        for pid in sorted(names, key=lambda pid: (pid not in kfd, names[pid] in _BROKERS, pid)):
            drm = []
            for client in self._drm_clients(pid):
                if (client.pci, client.id) not in counted:
                    counted.add((client.pci, client.id))
                    drm.append(client)
            if drm or pid in kfd:
                memory = self._memory(pid, drm, gpus if pid in kfd else ())
                processes.append(Process(pid, names[pid], pid in kfd, memory, drm))
        seconds = self._engine_time.add(processes, time.monotonic())
        return Clients(processes, self._index.hidden, seconds)

    def _name(self, pid: int) -> str:
        name = (read_bytes(f"{self._proc}/{pid}/comm", 64) or b"").removesuffix(b"\n")
        return name.replace(b"\0", b"").decode(errors="backslashreplace") or UNKNOWN

    def _drm_clients(self, pid: int) -> list[DrmClient]:
        texts = (
            read_bytes(f"{self._proc}/{pid}/fdinfo/{descriptor}") or b""
            for descriptor in self._index.descriptors.get(pid, ())
        )
        return [client for text in texts if (client := parse_fdinfo(text.decode("latin-1")))]

    def _memory(
        self, pid: int, drm: Sequence[DrmClient], through_kfd: Sequence[Gpu]
    ) -> dict[tuple[str, str], int]:
        memory: Counter[tuple[str, str]] = Counter()
        for client in drm:
            for domain, size in client.memory.items():
                memory[client.pci, domain] += size
        for gpu in through_kfd:
            # The same buffers as in fdinfo, so only an excess counts. Anyone may read this file,
            # which makes it all that is known of another user's process.
            requested = read_int(f"{self._kfd}/{pid}/vram_{gpu.node.gpu_id}") or 0
            if (excess := requested - memory[gpu.pci, "vram"] - memory[gpu.pci, "gtt"]) > 0:
                memory[gpu.pci, _rocm_domain(gpu)] += excess
        return dict(memory)


def _rocm_domain(gpu: Gpu) -> str:
    """Name the domain of ROCm's memory. KFD says VRAM, but a bank above the carve-out is GTT."""
    carve_out = read_int(f"{gpu.directory}/mem_info_vram_total") or 0
    return "gtt" if gpu.integrated and gpu.node.bank.get("size_in_bytes", 0) > carve_out else "vram"


class EngineTime:
    """Adds up each client's growth by process name, so that an exit takes nothing away."""

    def __init__(self) -> None:
        self._totals: Counter[tuple[str, str, str]] = Counter()
        self._names_seen_at: dict[str, float] = {}
        # Kept after a client goes, since one failed read must not count its past a second time.
        self._highest: dict[tuple[str, str], dict[str, int]] = {}

    def add(self, processes: Sequence[Process], now: float) -> dict[tuple[str, str, str], float]:
        for process in processes:
            if process.name in self._names_seen_at:
                self._names_seen_at[process.name] = now
        for process in processes:
            for client in process.drm:
                # Put back last, so that the longest gone come first.
                highest = self._highest.pop((client.pci, client.id), {})
                self._highest[client.pci, client.id] = highest
                for engine, nanoseconds in client.engines.items():
                    if (growth := nanoseconds - highest.get(engine, 0)) > 0:
                        highest[engine] = nanoseconds
                        self._totals[client.pci, self._label(process.name, now), engine] += growth
        limit = _CLIENTS_REMEMBERED + sum(len(process.drm) for process in processes)
        while len(self._highest) > limit:
            del self._highest[next(iter(self._highest))]
        return {key: nanoseconds / 1e9 for key, nanoseconds in self._totals.items()}

    def _label(self, name: str, now: float) -> str:
        seen = self._names_seen_at
        if name not in seen and len(seen) >= MAX_NAMES:
            oldest = min(seen, key=seen.__getitem__)
            if now - seen[oldest] < _FORGET_SECONDS:
                return OTHERS
            del seen[oldest]
            for key in [key for key in self._totals if key[1] == oldest]:
                del self._totals[key]
        seen[name] = now
        return name
