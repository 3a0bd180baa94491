"""What Ollama and a resident server have in common, as what a worker tests."""

import contextlib
import hashlib
import json
import math
import os
import time
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, TypeVar

from apufleet_checks import kernel_cache, marked, variables
from apufleet_checks.cases import Failure, Plan, Untestable
from apufleet_checks.llm.llama_cpp import CPU, Device
from apufleet_checks.llm.servers import ledger
from apufleet_checks.llm.servers.endpoint import Endpoint, Late, Trouble
from apufleet_checks.targets import Inventory, Target

T = TypeVar("T")

# The shortest stall limit is half a second.
_LOOK_SECONDS = 0.2
# A hung server may spin, so its CPU time shows progress only for so long.
_BUSY_SECONDS = 600
# Of a core. Answering polls takes far less.
_BUSY_SHARE = 0.2


class Served(Target):
    """Its settings are those of apufleet_agent.runtimes.launchers.RunningServer."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        self.endpoint = Endpoint(**settings["endpoint"])
        self.model: str = settings["model"]
        self.ledger = Path(settings["ledger"])
        # What /proc shows of the server: see apufleet_agent.runtimes.server_stack.
        self.process: Mapping[str, Any] = settings["process"]
        self._cache: Path | None = None

    @abstractmethod
    def identity(self) -> dict[str, str]:
        """Ask the server what it is, without waking a model."""

    def variables(self) -> dict[str, str]:
        return variables.to_echo(self.process["variables"] or {})

    def inventory(self) -> Inventory:
        try:
            components = self.identity()
        except Trouble as error:
            return Inventory({}, problem=str(error), busy=isinstance(error, Late))
        # Without the process, only asking again shows a restart.
        return Inventory(components | self.process["components"], self.process["watch"])

    def survey(self, root: str, render_nodes: list[str]) -> dict[str, Any]:
        found = self.inventory()
        return {"components": found.components, "access": None, "problem": found.problem}

    def use_cache(self, root: Path, limit: int) -> Path | None:
        self._cache = root if kernel_cache.is_writable(str(root)) else None
        for path in ledger.abandoned(root):
            if ledger.read(path).is_settled:
                with contextlib.suppress(OSError):
                    path.unlink()
        return None

    def device(self, name: str, plan: Plan) -> Device:
        if name == "cpu":
            return CPU
        if name not in ("gpu", "gpu:0"):
            raise Untestable(f"a running server chooses its own GPU, so ask for gpu and not {name}")
        chips = list(plan.host.get("chips", {}))
        only = len(chips) == 1 and not os.path.exists("/dev/nvidiactl")
        return Device("gpu:0", "", "GPU", pci_slot=chips[0].rpartition(".")[0] if only else "")

    def recall(self, *key: object) -> Any:
        """Return what an earlier job has kept under this key, or None."""
        with contextlib.suppress(OSError, ValueError):
            if path := self._kept_at(key):
                return json.loads(path.read_text())
        return None

    def keep(self, content: object, *key: object) -> None:
        with contextlib.suppress(Untestable):
            if path := self._kept_at(key):
                ledger.write_json(path, content)

    def _kept_at(self, key: object) -> Path | None:
        # The name `default` can stand for one server after another.
        digest = hashlib.sha256(json.dumps([self.endpoint.port, key]).encode()).hexdigest()
        return self._cache and self._cache / f"{digest[:16]}.json"

    def together(self, requests: Sequence[Callable[[], T]], beat: Callable[[], None]) -> list[T]:
        """Make these requests at once. The agent ends a worker whose server shows no progress."""
        with ledger.amending(self.ledger) as entries:
            entries.requests = len(requests)
        pool = ThreadPoolExecutor(len(requests))
        calls = [pool.submit(request) for request in requests]
        pool.shutdown(wait=False)
        until, cpu, sign = time.monotonic() + _BUSY_SECONDS, math.inf, None
        while wait(calls, _LOOK_SECONDS).not_done:
            before, cpu = cpu, self._cpu_seconds()
            at_work = cpu - before > _BUSY_SHARE * _LOOK_SECONDS and time.monotonic() < until
            if at_work or sign != (sign := self.sign_of_progress() or sign):
                beat()
        beat()
        # A crash breaks off some requests, and the others then find nothing that listens.
        calls_failed = [call for call in calls if isinstance(call.exception(), Failure)]
        return [call.result() for call in calls_failed or calls]

    def sign_of_progress(self) -> object:
        """Return something that changes while the server gets on, with anyone's request."""
        return None

    def _cpu_seconds(self) -> float:
        return marked.cpu_seconds(marked.with_descendants(filter(None, [self.process["pid"]])))
