"""A running Ollama, as what a worker tests."""

import contextlib
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from http import HTTPStatus
from pathlib import Path
from typing import Any, cast

from apufleet_checks.cases import MIB, Failure, Plan, Skip, Trial, Untestable
from apufleet_checks.llm import models
from apufleet_checks.llm.llama_cpp import Device
from apufleet_checks.llm.servers import ledger, ollama_store
from apufleet_checks.llm.servers.endpoint import Dropped, Refused, Trouble, reading
from apufleet_checks.llm.servers.served import Served

# For a runner, and for what Ollama wants free on a GPU before it loads a model beside others.
_HOST_BYTES, _GPU_BYTES, _CPU_BYTES = 256 * MIB, 1024 * MIB, 64 * MIB
# Unless OLLAMA_MAX_LOADED_MODELS says otherwise, with one GPU or none.
_USUAL_MOST_LOADED = 3
# How long it is remembered that a model was pushed out, where a restart of Ollama cannot be seen.
_REMEMBERED_SECONDS = 30 * 86400
# If nobody is left to unload our model, Ollama does so after this long.
KEEP_ALIVE = "30s"
# The embedding table and its buffers stay in host memory.
_LEAST_ON_GPU = 0.5
_NO_MEMORY = re.compile(
    r"out of memory|OutOf(Device|Host)Memory|(failed|unable) to allocate|requires more system"
    r"|memory layout cannot|signal: (killed|terminated|interrupt)",
    re.IGNORECASE,
)
_TOO_OLD = re.compile(r"unknown model architecture|invalid ggml type|not supported by your version")
_CRASHED = re.compile(
    r"(runner|llama-server) (process )?(has|no longer)|error was encountered while running"
    r"|unsupported value|(CUDA|ROCm|HIP) error|GGML_ASSERT|DeviceLost|Memory access fault|\bEOF\b"
)


class Ollama(Served):
    def identity(self) -> dict[str, str]:
        if not (version := self.endpoint.find("/api/version").get("version")):
            raise Trouble(f"{self.endpoint.url} is not Ollama; name another kind as a `server`")
        return {"ollama": self.endpoint.quote(version)}

    def open_devices(self, name: str, plan: Plan, beat: Callable[[], None]) -> Sequence[Device]:
        self.together([lambda: ollama_store.sweep(self.endpoint, self.ledger.parent)], beat)
        return [self.device(name, plan)]

    def setting(self, name: str) -> str | None:
        """Return a variable of the server's, or None if its environment cannot be read."""
        known = self.process["variables"]
        return None if known is None else known.get(name, "").strip("\"' ").lower()

    @contextlib.contextmanager
    def uploaded(self, model: models.Model, trial: Trial, working_bytes: int = 0) -> Iterator[str]:
        """Give the name under which one of our models is in the store, until the block ends."""
        name = ollama_store.name_for(model.name, self.ledger)
        file = Path(self.settings["scratch"]) / f"{model.name}.gguf"
        try:
            file.parent.mkdir(0o700, exist_ok=True)
            models.write(model, file)
        except OSError as error:
            raise Untestable(f"cannot write {file}: {error.strerror}") from None
        with self.room_for(file.stat().st_size + working_bytes, trial):
            self.together(
                [lambda: ollama_store.upload(self.endpoint, name, file, self.ledger)], trial.beat
            )
            os.unlink(file)
            yield name

    @contextlib.contextmanager
    def room_for(self, size: int, trial: Trial) -> Iterator[None]:
        """Skip the case if one more model would push another out, and restore all afterwards."""
        trial.require_memory(size + trial.plan.sized(_GPU_BYTES, _CPU_BYTES), _HOST_BYTES)
        before = ollama_store.residents(self.endpoint)
        if before and (reason := self._why_full(before)):
            raise Skip(f"it would push {', '.join(before)} out of Ollama, {reason}")
        with ledger.amending(self.ledger) as entries:
            entries.displaced, entries.spared = list(before.values()), []
        try:
            yield
        finally:
            self._restore(before, trial)

    def _why_full(self, loaded: Mapping[str, Any]) -> str:
        asked = self.setting("OLLAMA_MAX_LOADED_MODELS") or ""
        most = (int(asked) if asked.isdecimal() else 0) or _USUAL_MOST_LOADED
        if len(loaded) >= most:
            return f"which keeps at most {most} loaded"
        when = self.recall("pushed out", self.process["pid"], sorted(loaded)) or 0
        return "as happened before" if time.time() - when < _REMEMBERED_SECONDS else ""

    def _restore(self, before: Mapping[str, Any], trial: Trial) -> None:
        try:
            if gone := ollama_store.missing(self.endpoint, ledger.read(self.ledger)):
                self.keep(time.time(), "pushed out", self.process["pid"], sorted(before))
                trial.details["loaded_again"] = ", ".join(model["name"] for model in gone)
            self.together([lambda: ollama_store.restore(self.endpoint, self.ledger)], trial.beat)
        except Trouble as error:
            # Not raised, since it would hide a failure. The next job tries again.
            trial.warnings.append(f"Ollama could not be left as it was: {error}")

    def generate(self, request: Mapping[str, Any]) -> dict[str, Any]:
        """Only a crash of the runner is a failure. Any other refusal has tested nothing."""
        try:
            answer = self.endpoint.call(
                "/api/generate", {"raw": True, "stream": False, **request}, None
            )
        except Dropped as error:
            # Ollama itself does no GPU work, so someone has stopped it.
            raise Untestable(str(error)) from None
        except Refused as error:
            raise _meaning(error) from None
        with reading("Ollama's answer"):
            return dict(answer)

    def share_on_gpu(self, name: str) -> float:
        """Look at the loaded models, and note which of the owner's are still among them."""
        loaded = ollama_store.listed(self.endpoint, "/api/ps")
        if not (entry := loaded.get(name)):
            raise Untestable("Ollama has unloaded the model, so where it ran is not known")
        with ledger.amending(self.ledger) as entries:
            entries.spared = sorted({*entries.spared, *loaded} - {name})
        with reading("Ollama's /api/ps"):
            return float(entry["size_vram"] / entry["size"])

    def require_on(self, name: str, on_gpu: bool, least: float = _LEAST_ON_GPU) -> None:
        share = self.share_on_gpu(name)
        if on_gpu and share <= least:
            raise Untestable(
                f"Ollama fell back to the CPU, with {share:.0%} of the model on the GPU: see what "
                "its log says of the GPU as it starts. To test the CPU, ask for --device cpu"
            )
        if share and not on_gpu:
            raise Untestable(f"Ollama has {share:.0%} of the model on the GPU, and cpu was asked")


def of(trial: Trial) -> Ollama:
    return cast(Ollama, trial.plan.target)


def placement(on_gpu: bool) -> dict[str, int]:
    """For a GPU, Ollama decides by itself, as it does for the owner's models."""
    return {} if on_gpu else {"num_gpu": 0}


def _meaning(error: Refused) -> Exception:
    if _TOO_OLD.search(error.said):
        return Skip(f"this Ollama cannot load the model: {error.said}")
    if _NO_MEMORY.search(error.said):
        return Untestable(f"out of memory: {error.said}")
    if error.status == HTTPStatus.INTERNAL_SERVER_ERROR and _CRASHED.search(error.said):
        return Failure(f"crashed: Ollama says: {error.said}")
    return error
