"""The demo's fleet: a collector, an agent for this host, and agents that read made-up hosts."""

from collections.abc import Callable
from dataclasses import dataclass

from apufleet.errors import Unavailable
from apufleet.names import (
    AGENT_METRICS_PORT,
    COLLECTOR_HTTP_PORT,
    COLLECTOR_PORT,
    Address,
    parse_address,
)
from apufleet_cli.daemons import LOOPBACK, Daemon, Daemons, is_free

_ANY_PORT = f"{LOOPBACK}:0"
_SERVING = r"serving metrics on (http://[^/\s]+)"
# Short, so that nobody waits for the demo.
SETTLE = "1s"
# The simulated host that a user comes to, and the labels that select it alone.
SHARED_HOST = "sim-halo-1"
SHARED_LABELS = {"use": "shared"}
# Each with the options of the tree that it reads.
_SIMULATED = {SHARED_HOST: (), "sim-halo-2": ("--carve-out", "96GiB", "--busy")}


@dataclass(frozen=True)
class Fleet:
    address: Address
    metrics: dict[str, str]
    daemons: list[Daemon]
    starter: Daemons

    def require_running(self) -> None:
        for daemon in self.daemons:
            daemon.require_running()

    def simulate(self, change: str) -> None:
        """Change the tree of SHARED_HOST."""
        _finish(_simulate(self.starter, SHARED_HOST, change))


def start_fleet(daemons: Daemons, python: str) -> Fleet:
    """Return once every agent has connected."""
    directory = daemons.directory

    def serve(name: str, module: str, *options: object) -> Daemon:
        state = directory / name.replace(" ", "-")
        return daemons.start(name, module, "serve", "--insecure", "--state-dir", state, *options)

    builders = {name: _simulate(daemons, name, *options) for name, options in _SIMULATED.items()}
    collector = _on_default_ports(
        lambda grpc, http: serve(
            "collector", "apufleet_collector", "--listen", grpc, "--http", http
        ),
        COLLECTOR_PORT,
        COLLECTOR_HTTP_PORT,
    )
    address = parse_address(collector.wait_for(r"serving gRPC on (\S+)")[1], COLLECTOR_PORT)
    common = ("--collector", address, "--python", python, "--settle", SETTLE)
    agents = {}
    for name, builder in builders.items():
        _finish(builder)
        labels = {"simulated": "true", **(SHARED_LABELS if name == SHARED_HOST else {})}
        made_up = ["--root", directory / "roots" / name]
        made_up += [f"--label={key}={value}" for key, value in labels.items()]
        options = (*common, *made_up, "--name", name, "--device", "cpu", "--listen", _ANY_PORT)
        agents[name] = serve(name, "apufleet_agent", *options)
    own = _on_default_ports(
        lambda http: serve("agent", "apufleet_agent", *common, "--listen", http), AGENT_METRICS_PORT
    )
    for agent in (own, *agents.values()):
        agent.wait_for("connected to")
    everyone = {"collector": collector, "this host": own, **agents}
    metrics = {name: f"{each.wait_for(_SERVING)[1]}/metrics" for name, each in everyone.items()}
    metrics = {"fleet page": metrics["collector"].removesuffix("metrics"), **metrics}
    return Fleet(address, metrics, list(everyone.values()), daemons)


def _simulate(daemons: Daemons, host: str, *options: str) -> Daemon:
    root = daemons.directory / "roots" / host
    return daemons.start(f"{host}-tree", "apufleet_agent.simulation", root, *options)


def _finish(builder: Daemon) -> None:
    if builder.process.wait():
        raise builder.failure("could not be built")


def _on_default_ports(start: Callable[..., Daemon], *ports: int) -> Daemon:
    """Start a daemon on these ports where they are free, and on any others where not."""
    daemon = start(*(f"{LOOPBACK}:{port}" if is_free(port) else _ANY_PORT for port in ports))
    try:
        daemon.wait_for(_SERVING)
    except Unavailable:
        if daemon.process.poll() is None:
            raise
        # Someone may have taken a port since we looked. Any other cause shows again.
        daemon = start(*[_ANY_PORT] * len(ports))
    return daemon
