"""How a worker is started and stopped, and how it reaches what it tests."""

import asyncio
import errno
import logging
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from apufleet.errors import InvalidInput
from apufleet.quantities import format_duration
from apufleet.v1.host_pb2 import (
    RUNTIME_KIND_CONTAINER,
    RUNTIME_KIND_INTERPRETER,
    RUNTIME_KIND_PROGRAMS,
    RUNTIME_KIND_SERVER,
)
from apufleet_agent.config.local_urls import parse_url, read_token
from apufleet_agent.config.runtimes import RuntimeConfig
from apufleet_agent.runtimes import cpu_slice, privileges, server_stack
from apufleet_agent.runtimes.worker_output import cause_in
from apufleet_checks import variables
from apufleet_checks.access import obstacle
from apufleet_checks.llm.servers import ledger, ollama_store
from apufleet_checks.llm.servers.endpoint import Endpoint
from apufleet_checks.untestable import Untestable

log = logging.getLogger(__name__)

# Besides the variables that matter to the stack, a worker inherits only these. PYTHONPATH would
# expose the agent's packages, and the rest may hold credentials.
_INHERITED = ("PATH", "HOME", "USER", "LOGNAME", "LANG", "LC_ALL", "TMPDIR", "LD_LIBRARY_PATH")
# The agent's options, and what systemd hands to the agent alone.
_THE_AGENTS = ("APUFLEET_", "CREDENTIALS_DIRECTORY", "NOTIFY_SOCKET", "LISTEN_")
_OWNER_LABEL = "apufleet.agent"
_CACHE_IN_CONTAINER = "/var/cache/apufleet"
# For engine commands other than `run` and `pull`.
_ENGINE_SECONDS = 30


class CannotStart(Exception):
    """The runtime is unusable, which says nothing about the GPU."""


@dataclass(frozen=True)
class Launch:
    command: Sequence[str]
    env: Mapping[str, str]
    # The kernel cache, as the worker sees it.
    cache: str
    container: str = ""
    # For what is not torch, the settings of its apufleet_checks.targets.Target. The worker then
    # runs on the host, and any container is its programs'.
    target: Mapping[str, Any] = field(default_factory=dict)

    @property
    def is_contained(self) -> bool:
        """Whether the worker itself runs in a container."""
        return bool(self.container) and not self.target


class Interpreter:
    """Starts workers in a Python that has torch."""

    kind = RUNTIME_KIND_INTERPRETER

    def __init__(self, config: RuntimeConfig) -> None:
        self.config = config

    def launch(
        self, program: str, env: Mapping[str, str], cache: Path | None, mark: str = ""
    ) -> Launch:
        merged = {**_inherited(), **variables.that_matter(os.environ), **self.config.env, **env}
        command = [self.config.python, "-c", program]
        return Launch(command, _without_empty(merged), str(cache or ""))

    def likely_cause(self, error: CannotStart) -> str:
        """Name what blocks the way to the interpreter, if anything: often a home directory."""
        python = self.config.python
        denied = os.strerror(errno.EACCES) in str(error) and "/" in python
        return obstacle(python, os.X_OK) if denied else ""

    async def stop(self, launch: Launch) -> None:
        """Do nothing, since killing the process group is enough."""

    async def remove_leftovers(self) -> None:
        """Do nothing, since an earlier agent's workers ended with it."""


class Container:
    """Starts workers in containers, with the command line that Docker and Podman share."""

    kind = RUNTIME_KIND_CONTAINER

    def __init__(self, config: RuntimeConfig, owner: str) -> None:
        self.config = config
        self._label = f"{_OWNER_LABEL}={owner}"

    def launch(
        self, program: str, env: Mapping[str, str], cache: Path | None, mark: str = ""
    ) -> Launch:
        # The z lets the container write there under SELinux.
        name, command = self.run_command(
            ["-v", f"{cache}:{_CACHE_IN_CONTAINER}:z"] if cache else []
        )
        for key, value in _without_empty({**self.config.env, **env}).items():
            command += ["-e", f"{key}={value}"]
        command += [self.config.image, self.config.python, "-c", program]
        return Launch(command, _engine_env(), _CACHE_IN_CONTAINER if cache else "", name)

    def run_command(self, options: Sequence[str]) -> tuple[str, list[str]]:
        """Return a new container's name, and the command that runs it, up to the image."""
        name = f"apufleet-{secrets.token_hex(6)}"
        command = [self.config.engine, "run", "--rm", "-i", "--name", name, "--label", self._label]
        command += options
        if cpu_slice.is_ours():
            command.append(f"--cgroup-parent={cpu_slice.NAME}")
        return name, [*command, *self.config.arguments]

    def likely_cause(self, error: CannotStart) -> str:
        """Explain the failure of a confined Podman, whose own words name only a symptom."""
        # The `docker` of podman-docker says on stderr what it is.
        podman = "podman" in Path(self.config.engine).name or "using podman" in str(error)
        remote = os.environ.get("CONTAINER_HOST") or os.environ.get("CONTAINER_CONNECTION")
        if remote or not podman or not privileges.children_are_confined():
            return ""
        return (
            "Podman cannot run containers without the privileges that this agent withholds; "
            "set CONTAINER_HOST to a Podman socket, as docs/guides/install.md describes"
        )

    async def stop(self, launch: Launch) -> None:
        """Remove the container, whose worker is the engine's child and outlives its client."""
        await self._remove([launch.container])

    async def remove_leftovers(self) -> None:
        listed = await self._engine("ps", "-a", "-q", "--filter", f"label={self._label}")
        if listed.returncode == 0 and (containers := listed.stdout.split()):
            await self._remove(containers)

    async def image_id(self, pull_seconds: float | None) -> str:
        """Return the image's id. A missing image is pulled only if given `pull_seconds`."""
        image = self.config.image
        inspect = ("image", "inspect", "--format", "{{.Id}}", image)
        result = await self._engine(*inspect)
        if result.returncode and pull_seconds:
            pulled = await self._engine("pull", "-q", image, seconds=pull_seconds)
            result = pulled if pulled.returncode else await self._engine(*inspect)
        if result.returncode:
            raise CannotStart(f"image {image} is not available: {cause_in(result.stderr)}")
        return result.stdout.strip()

    async def _remove(self, containers: Sequence[str]) -> None:
        # Podman's `rm -f` alone would first wait ten seconds for a polite exit.
        await self._engine("kill", *containers)
        await self._engine("rm", "-f", *containers)

    async def _engine(
        self, *arguments: str, seconds: float = _ENGINE_SECONDS
    ) -> subprocess.CompletedProcess[str]:
        engine = self.config.engine
        try:
            process = await asyncio.create_subprocess_exec(
                *privileges.unprivileged([engine, *arguments]),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=_engine_env(),
                start_new_session=True,
            )
        except OSError as error:
            raise CannotStart(f"cannot run the engine {engine}: {error.strerror}") from None
        try:
            output = await asyncio.wait_for(process.communicate(), seconds)
        except TimeoutError:
            raise CannotStart(
                f"`{engine} {arguments[0]}` did not finish in {format_duration(seconds)}"
            ) from None
        finally:
            if process.returncode is None:
                process.kill()
        stdout, stderr = (stream.decode(errors="replace") for stream in output)
        if privileges.was_not_run(process.returncode, stderr):
            cause = stderr.strip().rpartition(": ")[2]
            raise CannotStart(f"cannot run the engine {engine}: {cause}")
        return subprocess.CompletedProcess(arguments, await process.wait(), stdout, stderr)


class Programs:
    """Starts workers under the agent's own interpreter, to run llama.cpp wherever that is."""

    def __init__(self, config: RuntimeConfig, owner: str) -> None:
        self.config = config
        self.container = Container(config, owner) if config.image else None
        self.kind = RUNTIME_KIND_CONTAINER if config.image else RUNTIME_KIND_PROGRAMS

    def launch(
        self, program: str, env: Mapping[str, str], cache: Path | None, mark: str = ""
    ) -> Launch:
        config, name = self.config, ""
        scratch = (cache or Path(tempfile.gettempdir())) / mark
        launcher = list(config.launcher)
        if self.container:
            name, launcher = self.container.run_command(self._options(cache or scratch))
            launcher.append(config.image)
        target = {
            "provides": config.provides,
            "folder": config.llama_cpp,
            "launcher": launcher,
            "env": {**config.env, **env},
            "model": config.model,
            "scratch": str(scratch),
            # A container may run as any user. The folder above the cache keeps the host's out.
            "any_user": bool(self.container and cache),
        }
        # A launcher needs what an engine's client does, such as XDG_RUNTIME_DIR.
        own = (
            _engine_env() if launcher else _inherited() | variables.that_matter_to_llama(os.environ)
        )
        return Launch(own_interpreter(program), own, str(cache or ""), name, target)

    def _options(self, shared: Path) -> list[str]:
        # llama.cpp's own images have a program as their entry point. Its server is to listen on
        # the host's loopback.
        options = ["--entrypoint=", "--network=host", "-v", f"{shared}:{shared}:z"]
        folder = os.path.dirname(self.config.model)
        if os.path.isdir(folder) and not any(folder in each for each in self.config.arguments):
            options += ["-v", f"{folder}:{folder}:ro"]
        return options

    def likely_cause(self, error: CannotStart) -> str:
        if self.container:
            return self.container.likely_cause(error)
        denied = os.strerror(errno.EACCES) in str(error) and not self.config.launcher
        return obstacle(f"{self.config.llama_cpp}/llama-server", os.X_OK) if denied else ""

    async def stop(self, launch: Launch) -> None:
        if self.container:
            await self.container.stop(launch)

    async def remove_leftovers(self) -> None:
        if self.container:
            await self.container.remove_leftovers()


class RunningServer:
    """Starts workers under the agent's own interpreter, to send requests to the owner's server."""

    kind = RUNTIME_KIND_SERVER

    def __init__(self, config: RuntimeConfig, cache: Path | None) -> None:
        self.config = config
        self.url = parse_url(config.url)
        self.is_ollama = bool(config.ollama)
        # That of the latest worker: see apufleet_checks.llm.servers.ledger.
        self.ledger: Path | None = None
        self._cache = cache
        self._process = server_stack.ServerProcess()

    def launch(
        self, program: str, env: Mapping[str, str], cache: Path | None, mark: str = ""
    ) -> Launch:
        if env:
            raise CannotStart(f"a job cannot set {min(env)} in a server that is already running")
        scratch = (cache or Path(tempfile.gettempdir())) / mark
        self.ledger = scratch.with_suffix(ledger.SUFFIX)
        target = {
            "provides": self.config.provides,
            "model": self.config.model,
            "scratch": str(scratch),
            "ledger": str(self.ledger),
        }
        return Launch(own_interpreter(program), _inherited(), str(cache or ""), target=target)

    async def settings(self) -> dict[str, Any]:
        """Return the rest of the target's settings. They have the token, and go only to stdin.

        The agent reads /proc, since a worker has none of its privileges.
        """
        self._process = await server_stack.examine(self.url.port, self.is_ollama) or self._process
        return {"endpoint": asdict(self._endpoint()), "process": asdict(self._process)}

    def token(self) -> str:
        try:
            return read_token(self.config.token_file) if self.config.token_file else ""
        except InvalidInput as error:
            raise CannotStart(str(error)) from None

    def likely_cause(self, error: CannotStart) -> str:
        return ""

    async def stop(self, launch: Launch) -> None:
        await self._undo(ollama_store.restore, Path(launch.target["ledger"]))

    async def remove_leftovers(self) -> None:
        if self._cache:
            await self._undo(ollama_store.sweep, self._cache)

    async def _undo(self, undo: Callable[[Endpoint, Path], None], path: Path) -> None:
        try:
            if self.is_ollama:
                await asyncio.to_thread(undo, self._endpoint(), path)
        except (Untestable, CannotStart, OSError) as error:
            log.warning("any model of ours stays in Ollama until the next job: %s", error)

    def _endpoint(self) -> Endpoint:
        return Endpoint(**asdict(self.url), token=self.token())


Launcher = Interpreter | Container | Programs | RunningServer


def launcher_for(config: RuntimeConfig, owner: str, cache: Path | None = None) -> Launcher:
    """`owner` marks this agent's containers."""
    if config.url:
        return RunningServer(config, cache)
    if config.llama_cpp:
        return Programs(config, owner)
    return Container(config, owner) if config.image else Interpreter(config)


def container_of(launcher: Launcher) -> Container | None:
    if isinstance(launcher, Programs):
        return launcher.container
    return launcher if isinstance(launcher, Container) else None


def own_interpreter(program: str) -> list[str]:
    """Return the command that runs a program with the standard library alone."""
    return [sys.executable, "-I", "-S", "-c", program]


def handed_on() -> dict[str, str]:
    """Return the variables of this process that reach some kind of worker."""
    return _inherited() | variables.to_echo(os.environ)


def _inherited() -> dict[str, str]:
    return {name: os.environ[name] for name in _INHERITED if name in os.environ}


def _without_empty(env: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if value}


def _engine_env() -> dict[str, str]:
    """Return the environment of the engine's client, none of which enters the container."""
    return {name: value for name, value in os.environ.items() if not name.startswith(_THE_AGENTS)}
