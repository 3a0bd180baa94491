"""A configured runtime, and the fingerprint of the stack that it holds at present."""

import asyncio
import contextlib
import logging
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from apufleet.stacks import build_of
from apufleet.v1 import host_pb2
from apufleet_agent.config.runtimes import RuntimeConfig
from apufleet_agent.runtimes.fingerprints import fingerprint, host_components
from apufleet_agent.runtimes.launchers import CannotStart, container_of, launcher_for
from apufleet_agent.runtimes.pid_files import PidFiles
from apufleet_agent.runtimes.worker import Worker
from apufleet_agent.telemetry.gpus import has_gpu
from apufleet_checks.catalogue import TORCH

log = logging.getLogger(__name__)

# For a worker that imports no torch; a container's start is most of it.
_INVENTORY_SECONDS = 60


class Inventory(msgspec.Struct, frozen=True):
    """A runtime's own components, and what shows another process whether they still hold."""

    components: dict[str, str] = {}
    # Modification times by path. Empty if only a worker or a container's engine can tell.
    watched: dict[str, int | None] = {}

    def is_current(self) -> bool:
        return bool(self.watched) and all(_modified(p) == t for p, t in self.watched.items())


class SharedFolder(NamedTuple):
    on_host: Path
    in_worker: str


class Runtime:
    def __init__(
        self,
        name: str,
        config: RuntimeConfig,
        root: Path,
        caches: Path,
        owner: str,
        pid_files: PidFiles | None = None,
        low_priority: bool = True,
    ) -> None:
        """`owner` marks this agent's containers. `low_priority` is for unattended workers."""
        self.name = name
        self.low_priority = low_priority
        self.launcher = launcher_for(config, owner, caches.absolute() / name)
        self.container = container_of(self.launcher)
        self.description = host_pb2.Runtime(
            name=name,
            kind=self.launcher.kind,
            source=config.source,
            provides=config.provides,
            device=config.device or ("gpu" if has_gpu(root) else "cpu"),
            device_named=bool(config.device),
            trial=config.trial,
        )
        self._root = root
        self._pid_files = pid_files or PidFiles()
        self._cache = caches.absolute() / name
        self._refreshing = asyncio.Lock()
        self._components: dict[str, str] = {}
        # None if only a worker can tell whether the components have changed.
        self._watched: Sequence[str] | None = None
        # What the components were read from: an image id, or modification times.
        self._signature: object = None

    @property
    def inventory(self) -> Inventory:
        """What the last refresh found."""
        if self._watched is not None and isinstance(self._signature, dict):
            return Inventory(self._components, self._signature)
        return Inventory(self._components)

    def new_worker(self, env: Mapping[str, str]) -> Worker:
        cache = self._made_cache()
        build = build_of(self.description.fingerprint.components)
        return Worker(self.launcher, env, cache, self._pid_files, build)

    @contextlib.contextmanager
    def shared_folder(self, name: str) -> Iterator[SharedFolder]:
        """Make a folder in the cache for a worker to write to. It stays if it has work done."""
        cache = self._made_cache()
        try:
            (path := self._cache / name).mkdir(exist_ok=True)
            shutil.copymode(self._cache, path)
        except OSError as error:
            raise CannotStart(f"cannot make {path}: {error.strerror}") from None
        try:
            yield SharedFolder(path, f"{self.launcher.launch('', {}, cache).cache}/{name}")
        except BaseException:
            shutil.rmtree(path, ignore_errors=True)
            raise
        with contextlib.suppress(OSError):
            path.rmdir()

    def _made_cache(self) -> Path | None:
        with contextlib.suppress(OSError):
            self._cache.mkdir(parents=True, exist_ok=True)
            if self.container:
                # A container may run as any user. The folder above keeps the host's users out.
                self._cache.parent.chmod(0o700)
                self._cache.chmod(0o1777)
        return self._cache if os.path.isdir(self._cache) else None

    def explain(self, error: CannotStart) -> str:
        """Describe the error, and what is likely to be behind it."""
        if cause := self.launcher.likely_cause(error):
            return f"{error}: {cause}".encode(errors="replace").decode()
        return str(error)

    async def refresh(self, for_job_within: float | None = None) -> host_pb2.Runtime:
        """Bring the description up to date, without opening the GPU.

        For a job, a missing image is pulled and an interpreter's files are read whatever their
        modification times say.
        """
        async with self._refreshing:
            problem = ""
            try:
                await self.take_inventory(for_job_within)
                if self.description.provides == TORCH and "torch" not in self._components:
                    problem = (
                        f"{self.description.source} has no torch; "
                        "name an interpreter that has it, with --python or in the config"
                    )
            except CannotStart as error:
                self._components, self._signature, problem = {}, None, self.explain(error)
            if problem and problem != self.description.problem and not for_job_within:
                log.warning("runtime %s cannot run jobs: %s", self.name, problem)
            on_host = await asyncio.to_thread(host_components, self._root)
            # Replaced, never changed in place, so that whoever holds the old one can compare.
            self.description = host_pb2.Runtime(
                name=self.name,
                kind=self.launcher.kind,
                source=self.description.source,
                provides=self.description.provides,
                device=self.launcher.config.device or ("gpu" if has_gpu(self._root) else "cpu"),
                device_named=self.description.device_named,
                trial=self.description.trial,
                fingerprint=fingerprint(on_host | self._components),
                problem=problem,
            )
            return self.description

    async def take_inventory(self, for_job_within: float | None = None) -> dict[str, str]:
        """Return the runtime's own components, or raise CannotStart."""
        if self.container:
            image = await self.container.image_id(for_job_within)
            if image != self._signature:
                self._components = {**await self._ask_worker(for_job_within), "image": image}
                self._signature = image
        elif (
            for_job_within or self._watched is None or self._modification_times() != self._signature
        ):
            self._components = await self._ask_worker(for_job_within)
            self._signature = self._modification_times()
        return self._components

    async def _ask_worker(self, seconds: float | None) -> dict[str, str]:
        seconds = min(seconds or _INVENTORY_SECONDS, _INVENTORY_SECONDS)
        # Programs behind a launcher may see nothing of the host's but the cache.
        in_torch = self.description.provides == TORCH
        worker = (
            Worker(self.launcher, {}, None, self._pid_files) if in_torch else self.new_worker({})
        )
        try:
            await worker.start(seconds)
            worker.send(command="inventory")
            inventory = await worker.answer("inventory", seconds)
            await worker.leave(1)
        finally:
            await worker.kill()
        if inventory.get("busy") and self._components:
            self._watched = None
            return self._components
        if inventory["problem"]:
            raise CannotStart(inventory["problem"])
        self._watched = inventory["watch"]
        components: dict[str, str] = inventory["components"]
        return components

    def _modification_times(self) -> dict[str, int | None]:
        paths = (self.launcher.config.python, *(self._watched or ()))
        return {path: _modified(path) for path in paths}


def _modified(path: str) -> int | None:
    try:
        return os.stat(path).st_mtime_ns
    except OSError:
        return None
