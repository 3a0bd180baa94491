"""What a worker tests: torch, a build of llama.cpp, or a model server."""

import contextlib
import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from apufleet_checks.cases import Plan
from apufleet_checks.catalogue import LLAMA_CPP, OLLAMA, SERVER, TORCH

_CLASSES = {
    TORCH: "apufleet_checks.torch_target.Torch",
    LLAMA_CPP: "apufleet_checks.llm.llama_cpp.LlamaCpp",
    OLLAMA: "apufleet_checks.llm.servers.ollama.Ollama",
    SERVER: "apufleet_checks.llm.servers.resident_server.ResidentServer",
}


class Inventory(NamedTuple):
    """A runtime's part of the fingerprint."""

    components: Mapping[str, str]
    # Paths whose modification times change when the components do. None if the agent cannot tell.
    watch: Sequence[str] | None = None
    # Why the runtime cannot run jobs.
    problem: str = ""
    # Whether that is only a server's slowness, so that what was known of it still holds.
    busy: bool = False


class Opened(Protocol):
    """A device that is ready for cases."""

    @property
    def name(self) -> str:
        """As results show it: "cpu" or "gpu:N"."""

    @property
    def pci_slot(self) -> str:
        """Its PCI address up to the function, if that is known."""

    def select(self) -> None: ...
    def synchronize(self) -> None: ...
    def still_works(self) -> bool: ...


class Target(ABC):
    # The name of the stage that calls `load`, if there is anything to load.
    loading_stage = ""
    # What takes the place of a check's module in a job that makes a script for a failure.
    repro_module = ""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        """`settings` come from the runtime's launcher in the agent."""
        self.settings = settings

    @abstractmethod
    def variables(self) -> dict[str, str]:
        """Return the variables that matter, as what is tested gets them."""

    @abstractmethod
    def inventory(self) -> Inventory:
        """Read the stack without opening the GPU."""

    @abstractmethod
    def open_devices(self, name: str, plan: Plan, beat: Callable[[], None]) -> Sequence[Opened]:
        """Return the devices behind "cpu", "gpu" or "gpu:N". A missing GPU is never the CPU."""

    def survey(self, root: str, render_nodes: list[str]) -> dict[str, Any]:
        """Return the `components` and the `access` to the GPU, if known, for the doctor's rules.

        It may add the `variables` as what is tested gets them, or give only a `problem`.
        """
        return {"components": self.inventory().components, "access": None}

    def use_cache(self, root: Path, limit: int) -> Path | None:
        """Keep compiled kernels below `root`, and return this build's folder there."""
        return None

    def load(self, beat: Callable[[], None]) -> None:
        raise NotImplementedError

    def during(self, plan: Plan) -> AbstractContextManager[None]:
        """Return what is in force while a check's cases run."""
        return contextlib.nullcontext()

    def seed(self, seed: int, device: Any) -> None:  # noqa: B027
        """Seed any random numbers that a case does not draw itself."""


def load(greeting: Mapping[str, Any]) -> Target:
    settings = greeting.get("target") or {"provides": TORCH}
    module, _, name = _CLASSES[settings["provides"]].rpartition(".")
    target: Target = getattr(importlib.import_module(module), name)(settings)
    return target
