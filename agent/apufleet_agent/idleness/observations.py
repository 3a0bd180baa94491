"""What one poll of the host shows of other people's work. Our own processes are left out."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field

from apufleet_agent.telemetry.cpu import CpuTimes


@dataclass(frozen=True)
class Client:
    name: str
    uses_kfd: bool = False
    memory: int = 0
    # These three only ever rise. The last two are known for compute clients alone, if permitted.
    engine_seconds: Mapping[str, float] = field(default_factory=dict)
    cpu_seconds: float | None = None
    io_bytes: int | None = None

    @property
    def computes(self) -> bool:
        """Whether it computes. A compositor sends that engine the odd copy, but draws far more."""
        engines = self.engine_seconds
        return self.uses_kfd or engines.get("compute", 0) > engines.get("gfx", 0) / 4


@dataclass(frozen=True)
class GpuLoad:
    busy: float
    # Watts of the GPU alone and of the package, and bytes a second. None is not measured.
    power: float | None = None
    socket_power: float | None = None
    dram_traffic: float | None = None
    npu_busy: float | None = None


@dataclass(frozen=True)
class Service:
    name: str
    process: str
    requests: float | None
    # Why it gave no count, in words that follow its name.
    problem: str = ""

    @property
    def is_watched(self) -> bool:
        """Whether a request would show. Where nothing listens, the port may be the wrong one."""
        return bool(self.requests) or (self.requests == 0 and not self.problem)


@dataclass(frozen=True)
class Observation:
    # On the monotonic clock.
    time: float
    cpu: CpuTimes | None
    # The busy ticks that were ours: the agent's and its workers'.
    own_ticks: int = 0
    # By pid.
    clients: Mapping[int, Client] = field(default_factory=dict)
    gpus: Sequence[GpuLoad] = ()
    # All that the GPUs hold, which includes what hidden processes and our own worker do.
    gpu_memory: int = 0
    # Whether permissions hide some processes.
    hidden: bool = False
    # MemAvailable, as a share of RAM.
    available: float | None = None
    temperature: float | None = None
    services: Sequence[Service] = ()
    # Whether a job of ours is running, and whether on a GPU.
    own_job: bool = False
    own_gpu: bool = False
    # The clients that belong to a server which the job tests, and those that it started for us.
    borrowed: Set[int] = frozenset()
    started_for_us: Set[int] = frozenset()
    # That server's name, if a user's request to it would not show.
    blind_to: str = ""
    # What cannot be read, in plain words.
    unreadable: str = ""
