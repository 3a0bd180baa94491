"""One sample of everything that the agent reads from the host, in bounded time."""

import logging
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from apufleet_agent.telemetry.autosuspend import Pacing, PowerState
from apufleet_agent.telemetry.clients import ClientReader, Clients
from apufleet_agent.telemetry.gpu_metrics import Table, read_gpu_metrics
from apufleet_agent.telemetry.gpus import Gpu, GpuFinder
from apufleet_agent.telemetry.hwmon import Hwmon, read_hwmon
from apufleet_agent.telemetry.kernel_log import KernelEvents, KernelLog
from apufleet_agent.telemetry.memory import (
    GpuMemory,
    HostMemory,
    Ttm,
    absent_mem_info,
    read_mem_info,
    read_meminfo,
    read_ttm,
    whole_mem_info,
    whole_meminfo,
)
from apufleet_agent.telemetry.platform import Platform, PlatformReader
from apufleet_agent.telemetry.sensors import Quantity, Sensors
from apufleet_agent.telemetry.sources import Source, read_together

log = logging.getLogger(__name__)

SOURCES = {
    "amdgpu": "/sys/class/drm and the KFD topology; 0 on a host with no amdgpu device",
    "gpu_metrics": "the firmware's table; 0 also if its version is unknown",
    "hwmon": "the GPU's hwmon files, its busy percentages and its performance level",
    "gpu_memory": "the driver's mem_info files",
    "meminfo": "/proc/meminfo and the TTM limit",
    "platform": "the ACPI profile and the CPU's temperature",
    "clients": "DRM fdinfo and KFD's processes",
    "kmsg": "the kernel log",
}
# Without one of these, a source is down or the host's state is unknown.
_NEEDED_OF_CARD = {"gpu_metrics", "hwmon", (Quantity.ACTIVITY, "gfx"), (Quantity.POWER, "socket")}


@dataclass(frozen=True)
class Sample:
    """All that was read at one moment. What could not be is None, or absent from its mapping."""

    # On the monotonic clock.
    time: float
    gpus: Sequence[Gpu]
    # By the names in SOURCES. A source that each GPU has is up only if it is for all of them.
    up: Mapping[str, bool]
    host_memory: HostMemory | None
    ttm: Ttm | None
    platform: Platform | None
    clients: Clients | None
    kernel_events: KernelEvents | None
    # By PCI address.
    sensors: Mapping[str, Sensors]
    tables: Mapping[str, Table]
    performance_levels: Mapping[str, str]
    memory: Mapping[str, GpuMemory]
    # Discrete cards that have powered down.
    asleep: frozenset[str] = frozenset()
    # Those that hang on their way down or up. They are not read, and their sources are down.
    stuck: frozenset[str] = frozenset()
    # GPUs that are not asleep, and of whose hwmon files none can be read.
    without_hwmon: Sequence[str] = ()
    # The single values behind host_memory and memory, which are there only if all of theirs are.
    meminfo: Mapping[str, int] = field(default_factory=dict)
    mem_info: Mapping[str, Mapping[str, int]] = field(default_factory=dict)


class _GpuSources:
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.power = PowerState()
        self.memory = Source(lambda: read_mem_info(self.gpu) or None)
        self._table = Source(lambda: read_gpu_metrics(self.gpu))
        self._hwmon = Source(lambda: read_hwmon(self.gpu))
        self.of_sensors: list[Source[Any]] = [self._table, self._hwmon]
        self._pacing = Pacing(_NEEDED_OF_CARD)

    @property
    def table(self) -> Table | None:
        return self._table.value if self.power.is_awake else None

    @property
    def hwmon(self) -> Hwmon | None:
        return self._hwmon.value if self.power.is_awake else None

    def card_is_due(self, clients: Clients | None, fresh: bool) -> bool:
        """Whether to read a discrete card's sensors. Until then, its last readings stand."""
        pci = self.gpu.pci
        processes, engines = (clients.processes, clients.engine_seconds) if clients else ((), {})
        now = time.monotonic()
        self.power.update(self.gpu, now)
        if not self.power.is_awake:
            self._pacing.note_sleep()
            return False
        # ROCm keeps a card awake anyway, and only the sensors show its work.
        rocm = any(p.uses_kfd and p.memory.get((pci, "vram")) for p in processes)
        use = (self.memory.value, {key: each for key, each in engines.items() if key[0] == pci})
        return self._pacing.is_due(now, use) or rocm or fresh

    def note_card_read(self) -> None:
        now = time.monotonic()
        # It may have powered down in between.
        self.power.update(self.gpu, now)
        sensors, sources = self.sensors(None), {"gpu_metrics": self.table, "hwmon": self.hwmon}
        answered = [name for name, source in sources.items() if source and source.readings]
        self._pacing.note_reading(self.gpu, now, sensors.busy, {*answered, *sensors.readings})

    def sensors(self, platform: Platform | None) -> Sensors:
        hwmon = plain.readings if (plain := self.hwmon) else {}
        # The table is finer, and right where hwmon drops digits. For video it is the less certain.
        readings = {**hwmon, **(table.readings if (table := self.table) else {})}
        if (video := (Quantity.ACTIVITY, "video")) in hwmon:
            readings[video] = hwmon[video]
        if self.gpu.integrated and platform and platform.cpu_temperature:
            readings[Quantity.TEMPERATURE, "cpu"] = platform.cpu_temperature
        return Sensors(readings)


class Sampler:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.kernel_log = KernelLog(root)
        self.clients = ClientReader(root)
        self._finder = Source(GpuFinder(root).find)
        self._meminfo = Source(lambda: (read_meminfo(root), read_ttm(root)))
        self._platform = Source(PlatformReader(root).read)
        self._clients = Source(lambda: self.clients.read(self._finder.last_good or ()))
        self._kmsg = Source(self.kernel_log.read)
        # By card as well as address, so that a read blocked on a card that has gone holds up no
        # successor.
        self._of_gpus: dict[tuple[str, Path], _GpuSources] = {}
        self._lock = threading.Lock()
        self._latest: Sample | None = None
        self._latest_is_fresh = False
        self._told: set[str] = set()

    def sample(self, fresh: bool = False) -> Sample:
        """Take a sample, in under a second whatever blocks. Callers who overlap share one.

        A `fresh` one reads every discrete card that is awake, and so puts off its powering down.
        """
        asked = time.monotonic()
        with self._lock:
            too_stale = fresh and not self._latest_is_fresh
            if not self._latest or self._latest.time < asked or too_stale:
                self._read(fresh)
                self._latest, self._latest_is_fresh = self._assemble(), fresh
                self._tell(self._latest)
            return self._latest

    def _read(self, fresh: bool) -> None:
        shared: list[Source[Any]] = [self._finder, self._meminfo]
        about_gpus: list[Source[Any]] = [self._platform, self._kmsg, self._clients]
        known = self._of_gpus
        read_together([*shared, *_each(known), *(about_gpus if known else [self._kmsg])])
        gpus = {(gpu.pci, gpu.directory): gpu for gpu in self._finder.last_good or ()}
        self._of_gpus = {key: known.get(key) or _GpuSources(gpu) for key, gpu in gpus.items()}
        for key, sources in self._of_gpus.items():
            sources.gpu = gpus[key]
        new = {key: sources for key, sources in self._of_gpus.items() if key not in known}
        # Whether a discrete card is due depends on what the first round has shown.
        cards = [at for at in self._of_gpus.values() if not at.gpu.integrated]
        due = [at for at in cards if at.card_is_due(self._clients.value, fresh)]
        of_cards = [source for at in due for source in at.of_sensors]
        read_together([*_each(new), *of_cards, *(about_gpus if new and not known else ())])
        for at in due:
            at.note_card_read()

    def _assemble(self) -> Sample:
        each = {pci: sources for (pci, _), sources in self._of_gpus.items()}
        meminfo, ttm = self._meminfo.value or ({}, None)
        host_memory = whole_meminfo(meminfo)
        platform, clients = (self._platform.value, self._clients.value) if each else (None, None)
        tables = {pci: table for pci, at in each.items() if (table := at.table)}
        hwmons = {pci: hwmon for pci, at in each.items() if (hwmon := at.hwmon)}
        mem_info = {pci: at.memory.value or {} for pci, at in each.items()}
        memory = {
            pci: whole
            for pci, at in each.items()
            if (whole := whole_mem_info(at.gpu, mem_info[pci]))
        }
        read = {pci for pci, hwmon in hwmons.items() if hwmon.readings}
        asleep = frozenset(pci for pci, at in each.items() if at.power.asleep)
        without_hwmon = [pci for pci in each if pci not in asleep and pci not in read]
        events = self._kmsg.value
        up = {"amdgpu": bool(self._finder.value), "meminfo": bool(host_memory)}
        if each:
            awake = each.keys() - asleep
            up |= {
                "gpu_metrics": all(pci in tables and tables[pci].readings for pci in awake),
                "hwmon": not without_hwmon,
                "gpu_memory": len(memory) == len(each),
                "platform": platform is not None,
                "clients": clients is not None,
            }
        # A host with no GPU need not let us read its log, but one whose GPU has gone still counts.
        if each or events is not None:
            up["kmsg"] = events is not None
        return Sample(
            time=time.monotonic(),
            gpus=[at.gpu for at in each.values()],
            up=up,
            host_memory=host_memory,
            ttm=ttm,
            platform=platform,
            clients=clients,
            kernel_events=events,
            sensors={pci: at.sensors(platform) for pci, at in each.items()},
            tables=tables,
            performance_levels={pci: hwmon.performance_level for pci, hwmon in hwmons.items()},
            memory=memory,
            asleep=asleep,
            stuck=frozenset(pci for pci, at in each.items() if at.power.stuck),
            without_hwmon=without_hwmon,
            meminfo=meminfo,
            mem_info=mem_info,
        )

    def blind_spots(self, sample: Sample) -> dict[str, str]:
        """What the sample lacks and why, in plain words, by a key that stays the same."""
        found = {
            name: f"cannot read {_absent(name, sample)} at present"
            for name, up in sample.up.items()
            if not up
        }
        if sample.gpus and not sample.ttm:
            found["ttm"] = "cannot read the TTM limit, /sys/module/ttm/parameters/pages_limit"
        if not sample.gpus:
            found["amdgpu"] = "no amdgpu device is present, so there are no GPU metrics"
        if "kmsg" in found and self.kernel_log.problem:
            found["kmsg"] = self.kernel_log.problem
        for pci, table in sample.tables.items():
            if not table.known:
                found["gpu_metrics"] = (
                    f"{pci} has gpu_metrics {table.version}, which this release does not know; "
                    "it falls back to hwmon"
                )
        for pci in sorted(sample.stuck):
            found[f"stuck {pci}"] = f"{pci} is stuck powering down or up, so it is not read"
        if sample.clients and sample.clients.hidden:
            found["hidden"] = (
                "some processes cannot be examined, so the GPU's clients may be incomplete; "
                "other users' need CAP_SYS_PTRACE and CAP_DAC_READ_SEARCH"
            )
        return found

    def _tell(self, sample: Sample) -> None:
        spots = self.blind_spots(sample)
        for key in sorted(spots.keys() - self._told):
            log.info("%s", spots[key])
        self._told = set(spots)


def _absent(source: str, sample: Sample) -> str:
    """Name what a source that is down really lacks."""
    if source == "meminfo":
        names = [name for name in ("MemTotal", "MemAvailable") if name not in sample.meminfo]
        return f"{' and '.join(names) or 'sizes that agree'} in /proc/meminfo"
    awake = [gpu.pci for gpu in sample.gpus if gpu.pci not in sample.asleep]
    if source == "gpu_memory":
        lacks = {pci: absent_mem_info(sizes) for pci, sizes in sample.mem_info.items()}
    elif source == "gpu_metrics":
        lacks = {
            pci: "gpu_metrics, the firmware's table" for pci in awake if pci not in sample.tables
        }
    elif source == "hwmon":
        lacks = dict.fromkeys(sample.without_hwmon, "the GPU's hwmon files and busy percentages")
    else:
        lacks = {}
    several = len(sample.gpus) > 1
    named = [f"{what} for {pci}" if several else what for pci, what in lacks.items() if what]
    return "; ".join(named) or SOURCES[source].partition(";")[0]


def _each(of_gpus: Mapping[Any, _GpuSources]) -> list[Source[Any]]:
    """The sources that every sample reads."""
    return [
        source
        for at in of_gpus.values()
        for source in (at.memory, *(at.of_sensors if at.gpu.integrated else ()))
    ]
