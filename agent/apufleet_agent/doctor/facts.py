"""What the rules are given. None always means "could not be read", never "fine"."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from apufleet.v1.result_pb2 import VERDICT_PASS, CaseResult
from apufleet_agent.telemetry.gpus import Gpu
from apufleet_agent.telemetry.memory import GpuMemory, absent_mem_info
from apufleet_agent.telemetry.sampler import Sample
from apufleet_checks.catalogue import LLAMA_CPP

STRIX_HALO = "gfx1151"
_STRIX_HALO_ID = "0x1586"
# The probe's cases whose results the rules read.
PROBE_CASES = ("probe/versions", "probe/device", "probe/kernel")
OVERRIDE = "HSA_OVERRIDE_GFX_VERSION"
_CLIENTS_NAMED = 3


@dataclass(frozen=True)
class Rocm:
    """One copy of ROCm. What cannot be told of it is empty."""

    version: str = ""
    # As in the library's name, which may be all there is to go by.
    hip: str = ""
    # Its folder, as its clients see it.
    place: str = ""
    # Whether a Linux distribution built it.
    distributions: bool = False
    # What its rocBLAS has kernels for, and AMD's Python packages beside it.
    chips: tuple[str, ...] = ()
    packages: tuple[str, ...] = ()
    # The pid and name of each process that has it mapped. None for one that was found installed.
    clients: tuple[tuple[int, str], ...] = ()

    @property
    def described(self) -> str:
        users = ", ".join(f"{name} (pid {pid})" for pid, name in self.clients[:_CLIENTS_NAMED])
        users += " and others" * (len(self.clients) > _CLIENTS_NAMED)
        if users and not self.place:
            return f"the libraries of {users} cannot be read"
        version = self.version or (f"with HIP {self.hip}" if self.hip else "of unknown version")
        parts = [f"ROCm {version}", self.place and f"in {self.place}", users and f"used by {users}"]
        return " ".join(filter(None, parts))


@dataclass(frozen=True)
class Host:
    sample: Sample
    kernel: str
    # As "module.name": what the loaded modules have, and what the kernel's command line asks for.
    parameters: Mapping[str, str]
    boot_parameters: Mapping[str, str]
    # The driver of each AMD display device on the PCI bus, by address. Empty if it has none.
    drivers: Mapping[str, str]
    # By PCI address.
    render_nodes: Mapping[str, str]
    # False for a copy of a host's files, which says nothing about access.
    has_device_nodes: bool
    # The few variables that rules ask about, by the pid of a GPU client.
    client_variables: Mapping[int, Mapping[str, str] | None]
    amdvlk: str
    # The version of AMD's DKMS driver, or "unknown". Empty with the kernel's own driver.
    dkms: str
    # By PCI address, under the manual performance level: the clock's cap and its top, in MHz.
    clock_caps: Mapping[str, tuple[int, int]]
    rocm: Sequence[Rocm]

    @property
    def driver(self) -> str:
        """Where amdgpu comes from."""
        return f"amdgpu-dkms {self.dkms}" if self.dkms else f"kernel {self.kernel or 'unknown'}"


@dataclass(frozen=True)
class Access:
    """What blocks the worker from each node. Empty where nothing does."""

    kfd: str
    render: Mapping[str, str]
    denied_nodes: Sequence[str]


@dataclass(frozen=True)
class Stack:
    """A runtime, as its worker saw it."""

    # From files, as in the fingerprint.
    components: Mapping[str, str]
    variables: Mapping[str, str]
    access: Access | None
    results: Sequence[CaseResult] = field(default_factory=list)
    # Whether the config sets it up for checks, rather than its being whatever Python is at hand.
    needs_torch: bool = True

    @property
    def is_llama(self) -> bool:
        return LLAMA_CPP in self.components

    @property
    def back_ends(self) -> set[str]:
        """Those of llama.cpp, such as "vulkan" and "hip". Empty if they are not known."""
        return set(self._filed("llama.cpp.backend").split(",")) - {"", "unknown"}

    @property
    def known_back_ends(self) -> set[str]:
        if not self.back_ends:
            raise Unknown("the build's back ends cannot be told from its files")
        return self.back_ends

    def passed(self, case_id: str) -> list[CaseResult]:
        return [c for c in self.results if c.id == case_id and c.verdict == VERDICT_PASS]

    def version(self, name: str) -> str:
        """Return a component's version as the imported torch gives it, or else as its files do."""
        said = next((c.details.get(name) for c in self.results if c.id == "probe/versions"), None)
        return said if said and said not in ("none", "unreadable") else self._filed(name)

    def _filed(self, name: str) -> str:
        return self.components.get(name, "")

    @property
    def rocm(self) -> str:
        """The ROCm version. Never from torch.version.hip, which is numbered differently."""
        tag = re.search(r"\+rocm(\d[\w.]*)", self.version("torch"))
        return (
            self._filed("package.rocm-sdk-core")
            or (tag[1] if tag else "")
            or self._filed("rocm")
            or self._filed("rocm.system")
        )

    @property
    def rocm_copy(self) -> Rocm | None:
        if not self.is_llama:
            return Rocm(self.rocm) if self.version("hip") else None
        if "hip" not in self.back_ends:
            return None
        version = self.rocm if numbers(self.rocm) else ""
        distributions = self._filed("rocm.origin") == "distribution"
        return Rocm(version, self._filed("hip"), distributions=distributions)

    @property
    def packages(self) -> list[str]:
        return [n.removeprefix("package.") for n in self.components if n.startswith("package.")]

    @property
    def crash(self) -> CaseResult | None:
        """The result that died of a signal, if one did."""
        return next((case for case in self.results if "signal" in case.details), None)


_NO_RUNTIME = Stack({}, {}, None)


@dataclass(frozen=True)
class Facts:
    """One GPU of a host, and the runtime that would use it."""

    host: Host
    gpu: Gpu
    stack: Stack = field(default_factory=lambda: _NO_RUNTIME)

    @property
    def of_runtime(self) -> bool:
        return self.stack is not _NO_RUNTIME

    @property
    def rocm_copies(self) -> Sequence[Rocm]:
        """The runtime's copy of ROCm, or with no runtime the host's."""
        if self.of_runtime:
            return [copy] if (copy := self.stack.rocm_copy) else []
        # While programs are at work, what they use counts, and not what else lies on the disk.
        used = [copy for copy in self.host.rocm if copy.clients]
        return used if used and all(copy.version or copy.hip for copy in used) else self.host.rocm

    @property
    def target(self) -> str:
        return self.gpu.gfx_target or (STRIX_HALO if self.gpu.device_id == _STRIX_HALO_ID else "")

    @property
    def known_target(self) -> str:
        if not self.target:
            raise Unknown("the GPU's KFD node cannot be read")
        return self.target

    @property
    def halo(self) -> bool:
        return self.target == STRIX_HALO

    @property
    def memory(self) -> GpuMemory:
        if memory := self.host.sample.memory.get(self.gpu.pci):
            return memory
        absent = absent_mem_info(self.host.sample.mem_info.get(self.gpu.pci, {}))
        raise Unknown(f"{absent} cannot be read")

    @property
    def ram(self) -> int:
        if total := self.host.sample.meminfo.get("MemTotal"):
            return total
        raise Unknown("MemTotal in /proc/meminfo cannot be read")

    @property
    def ttm_limit(self) -> int:
        if (ttm := self.host.sample.ttm) and ttm.limit:
            return ttm.limit
        raise Unknown("the TTM limit cannot be read")

    @property
    def opened(self) -> CaseResult | None:
        """The probe's description of this GPU, if torch opened it."""
        cases = [case for case in self.stack.passed("probe/device") if case.device != "cpu"]
        bus = str(int(self.gpu.pci.split(":")[-2], 16)) if _PCI.fullmatch(self.gpu.pci) else ""
        only = bus if len(self.host.sample.gpus) == 1 else None
        return next((case for case in cases if case.details.get("pci_bus_id", only) == bus), None)

    @property
    def ran_a_kernel(self) -> bool:
        device = self.opened.device if self.opened else None
        return any(case.device == device for case in self.stack.passed("probe/kernel"))


_PCI = re.compile(r"[0-9a-f]+:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")


class Unknown(Exception):
    """A rule needs a fact that could not be had. The text says which."""


def numbers(version: str) -> tuple[int, ...]:
    """The leading numbers: (7, 14, 0) from "7.14.0a20260609"."""
    leading = re.match(r"[0-9]{1,9}(\.[0-9]{1,9})*", version)
    return tuple(map(int, leading[0].split("."))) if leading else ()
