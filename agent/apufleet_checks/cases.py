"""What a check is written with.

A check's module has a function `cases(plan)` that lists Cases without doing any work. The
framework selects them, seeds them, opens the device, and turns each one's end into a verdict.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar

from apufleet_checks.untestable import Untestable as Untestable

if TYPE_CHECKING:
    import torch

    from apufleet_checks.devices import Device
    from apufleet_checks.switches import Switch

T = TypeVar("T")

MIB = 1 << 20
_LARGE = 64 * MIB


class Failure(Exception):
    """The stack gave a wrong answer."""


class WrongResult(Failure):
    """A result differs from its reference. `error` is relative, in the root mean square."""

    def __init__(self, message: str, result: str, error: float) -> None:
        super().__init__(message)
        self.result = result
        self.error = error


class Skip(Exception):
    """This case is not supported here, or does not fit."""


class Repro(NamedTuple):
    """A request for a script that shows one case's failure."""

    # The case's name, its check's module, and the device that it failed on.
    case: str
    module: str
    device: str
    # For any files that the script needs.
    directory: str
    # The time for shrinking it.
    seconds: float


@dataclass(frozen=True)
class Plan:
    """What the job asks of one check."""

    params: Mapping[str, Any]
    on_gpu: bool
    seed: int
    # Seconds without a beat after which the agent calls a case hung.
    stall_limit: float = math.inf
    # Seconds for the whole check on one device, and the names of the cases that share them.
    time_limit: float = math.inf
    selected: Sequence[str] | None = None
    # Bytes that a case may take on the GPU and in host memory. None is unknown.
    gpu_budget: int | None = None
    host_budget: int | None = None
    gpu_uses_host_memory: bool = False
    # What the agent saw of the host just before the worker started.
    host: Mapping[str, Any] = field(default_factory=dict)
    variables: Mapping[str, str] = field(default_factory=dict)
    # Whether a known fault fails its case, where it would otherwise warn.
    strict: bool = False
    # What is under test: see apufleet_checks.targets.
    target: Any = None
    # Whether the job has no timeout of its own, so that a duration is never cut to fit one.
    open_ended: bool = False
    # By check, for one that runs other checks' cases: their module and parameters.
    borrowed: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    # For a job that follows up a failure.
    switch: Switch | None = None
    repro: Repro | None = None

    @property
    def time_share(self) -> float:
        """One case's part of the time limit, in seconds."""
        return self.time_limit / len(self.selected or [None])

    def sized(self, gpu: T, cpu: T) -> T:
        """The CPU runs the same cases as a GPU, with all but the telling dimension shrunk."""
        return gpu if self.on_gpu else cpu


@dataclass(frozen=True)
class Case:
    # The case's id, less the check's name. It must not depend on the seed.
    name: str
    run: Callable[[Trial], None]
    # Whether the `quick` suite includes it.
    brief: bool = False
    # If not, it runs once, before any device is opened.
    on_device: bool = True
    # Whether the seed picks its shapes. If so, a draw that has failed is run again in later jobs.
    drawn: bool = False
    # Whether a GPU's libraries compile kernels for it, the first time that it runs on a stack.
    compiles: bool = False


def derive_seed(seed: int, name: str) -> int:
    """So that a case has the same inputs whichever other cases run."""
    return int.from_bytes(hashlib.sha256(f"{seed}/{name}".encode()).digest()[:7], "big")


class Trial:
    """One run of one case: its device and random numbers, and what it has found so far."""

    def __init__(
        self, plan: Plan, case_id: str, device: Device | None, beat: Callable[[], None]
    ) -> None:
        self.plan = plan
        self.case_id = case_id
        self.seed = derive_seed(plan.seed, case_id)
        # Call this between long operations, or the case will be taken to hang.
        self.beat = beat
        self.message = ""
        self.warnings: list[str] = []
        self.details: dict[str, str] = {}
        self.measurements: list[dict[str, object]] = []
        # For a benchmark: what its figure can be compared under, and when, by time.monotonic(),
        # its samples began and ended.
        self.definition = ""
        self.timed: tuple[float, float] | None = None
        # Whether running out of memory is no surprise.
        self.is_large = False
        # Whether it may leave the process unfit for another check.
        self.taints = False
        self._device = device

    @property
    def device(self) -> Device:
        if self._device is None:
            raise Untestable("this case was declared to need no device")
        return self._device

    @cached_property
    def generator(self) -> torch.Generator:
        """On the CPU, so that inputs are the same on every device."""
        import torch

        return torch.Generator().manual_seed(self.seed)

    def measure(
        self,
        name: str,
        value: float,
        unit: str,
        better: Literal["higher", "lower", "unspecified"] = "unspecified",
        samples: Sequence[float] = (),
    ) -> None:
        """Record a number in one of the base units that Measurement.unit lists."""
        if math.isfinite(value):
            self.measurements.append(
                {
                    "name": name,
                    "value": value,
                    "unit": unit,
                    "better": f"BETTER_{better.upper()}",
                    "samples": list(samples),
                }
            )

    def require_memory(self, device: int, host: int) -> None:
        """Skip the case unless these many bytes fit the job's budget."""
        self.is_large = device >= _LARGE
        # On unified memory the device's share comes out of the host's too.
        shared = not self.plan.on_gpu or self.plan.gpu_uses_host_memory
        needs = [("host", host + device * shared, self.plan.host_budget)]
        if self.plan.on_gpu:
            needs.append(("GPU", device, self.plan.gpu_budget))
        for place, need, budget in needs:
            if budget is not None and need > budget:
                raise Skip(
                    f"needs {math.ceil(need / MIB):,} MiB of {place} memory, "
                    f"and the job's budget is {budget // MIB:,} MiB"
                )
