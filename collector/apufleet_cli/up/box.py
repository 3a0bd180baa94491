"""The collector and the agent of `apufleet up`: starting them in order, and stopping them."""

import contextlib
import socket
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from apufleet import up_files
from apufleet.errors import InvalidInput, Unavailable
from apufleet.names import Address
from apufleet.state_dirs import InUse, default_state_dir, exclusive
from apufleet.tokens import ADMIN_FILE, Secret
from apufleet.v1.host_pb2 import Host
from apufleet.v1.job_pb2 import Job
from apufleet_cli.connection import connect
from apufleet_cli.daemons import LOOPBACK, Daemon, Daemons, is_free
from apufleet_cli.up import schedules
from apufleet_cli.up.settings import Settings, load, save, write

if TYPE_CHECKING:
    from apufleet import Client

# For the agent to end its job and hand in the results.
_STOP_SECONDS = 15


@dataclass(frozen=True)
class Box:
    client: "Client"
    page: str
    daemons: tuple[Daemon, ...]
    # One for each runtime that is new at this start.
    first_tests: list[Job]


def client_of(address: Address) -> "Client":
    return connect(address, insecure=False, token=_admin_token())


@contextlib.contextmanager
def started(settings: Settings, lock: int, *, test_now: bool) -> Iterator[Box]:
    """Yield once the agent has connected. `lock` is held until both daemons have gone."""
    with Daemons(up_files.directory(), [lock]) as daemons:
        collector, address, page = _start_collector(daemons, settings)
        with client_of(address) as client:
            known = {host.name: host for host in client.hosts()}
            if not known and not list(client.schedules()):
                schedules.add_schedules(client)
            state_dir = agent_dir()
            if settings.name in known and not (state_dir / "credentials" / settings.name).exists():
                client.readmit(settings.name)
            agent = daemons.start(
                "agent",
                "apufleet_agent",
                *("serve", "--collector", address, "--state-dir", state_dir),
                *("--no-metrics", "--name-by-kind", *settings.flags("name", "settle")),
                env={
                    "APUFLEET_TOKEN": client.create_token(name="up", lifetime="10m").secret,
                    "APUFLEET_INSECURE": "0",
                },
            )
            try:
                if not (name := agent.wait_for(r"(?:connected to .* as (\S+)|cannot join)")[1]):
                    raise agent.failure("was refused")
                if name != settings.name:
                    # As after `apufleet rename`.
                    save(load().changed({"name": name}))
                tests = _test_new_runtimes(client, name, known.get(name)) if test_now else []
                yield Box(client, page, (collector, agent), tests)
            finally:
                agent.process.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    agent.process.wait(_STOP_SECONDS)


def _test_new_runtimes(client: "Client", name: str, before: Host | None) -> list[Job]:
    """Without waiting for idleness, since the owner has just asked, and wants a verdict."""
    old = {runtime.name for runtime in before.runtimes} if before else set()
    new = [runtime.name for runtime in client.host(name).runtimes if runtime.name not in old]
    return [
        job for each in new for job in client.submit("quick", hosts=name, runtime=each, now=True)
    ]


def _start_collector(
    daemons: Daemons, settings: Settings, retry: bool = True
) -> tuple[Daemon, Address, str]:
    """On its last ports where they are free. Returns it with its address and that of its page."""
    grpc, http = ports = _free(load().ports)
    write(config := up_files.directory() / "collector.toml", settings.collector_config())
    collector = daemons.start(
        "collector",
        "apufleet_collector",
        *("serve", "--state-dir", up_files.collector_dir(), "--local-page"),
        *("--listen", Address(LOOPBACK, grpc), "--http", Address(LOOPBACK, http)),
        *("--config", config),
    )
    try:
        collector.wait_for("serving metrics on")
    except Unavailable:
        # Someone may have taken a port since we looked. Any other cause shows again.
        if retry and collector.process.poll() is not None:
            return _start_collector(daemons, settings, retry=False)
        raise
    if (saved := load()).ports != ports:
        save(saved.changed({"ports": ports}))
    return collector, Address(LOOPBACK, grpc), f"http://{LOOPBACK}:{http}/"


def _free(ports: tuple[int, int]) -> tuple[int, int]:
    with socket.create_server((LOOPBACK, 0)) as one, socket.create_server((LOOPBACK, 0)) as other:
        grpc, http = (
            port if is_free(port) else spare.getsockname()[1]
            for port, spare in zip(ports, (one, other), strict=True)
        )
    return grpc, http


def _admin_token() -> Secret:
    return Secret.read(up_files.collector_dir() / ADMIN_FILE)


def agent_dir() -> Path:
    """The agent's usual directory, which `run` and holds share, unless it is another fleet's."""
    usual, spare = default_state_dir("agent").absolute(), up_files.spare_agent_dir()
    try:
        with exclusive(usual / "agent.lock", "agent"):
            pins = {Secret.read(path).pin for path in usual.glob("credentials/[!.]*")}
    except (InUse, InvalidInput):
        return spare
    if spare.exists() or pins - {_admin_token().pin}:
        return spare
    # An agent lets every user enter its directory, to read its health and to hold the host.
    usual.parent.chmod(0o700)
    return usual
