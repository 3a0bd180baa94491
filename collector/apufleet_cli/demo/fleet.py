"""The demo's fleet: a collector, an agent for this host, and agents that read made-up hosts."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from apufleet.errors import Unavailable
from apufleet.names import (
    AGENT_METRICS_PORT,
    COLLECTOR_HTTP_PORT,
    COLLECTOR_PORT,
    Address,
    parse_address,
)
from apufleet_cli.daemons import LOOPBACK, Daemon, Daemons, is_free
from apufleet_cli.demo import simulated_hosts

_ANY_PORT = f"{LOOPBACK}:0"
_SERVING = r"serving metrics on (http://[^/\s]+)"
# Short, so that nobody waits for the demo.
_SETTLE = "1s"


@dataclass(frozen=True)
class Fleet:
    address: Address
    page: str
    daemons: list[Daemon]
    directory: Path

    def require_running(self) -> None:
        for daemon in self.daemons:
            daemon.require_running()


def start_fleet(daemons: Daemons, python: str, llama_cpp: Path | None) -> Fleet:
    """Return once every agent has connected."""
    directory = daemons.directory

    def serve(name: str, module: str, *options: object) -> Daemon:
        state = directory / name.replace(" ", "-")
        return daemons.start(name, module, "serve", "--insecure", "--state-dir", state, *options)

    roots = {name: simulated_hosts.root(directory, name) for name in simulated_hosts.UPDATES}
    builders = {
        name: daemons.start(f"{name}-tree", "apufleet_agent.simulation", root)
        for name, root in roots.items()
    }
    collector = _on_default_ports(
        lambda grpc, http: serve(
            "collector", "apufleet_collector", "--listen", grpc, "--http", http
        ),
        COLLECTOR_PORT,
        COLLECTOR_HTTP_PORT,
    )
    address = parse_address(collector.wait_for(r"serving gRPC on (\S+)")[1], COLLECTOR_PORT)
    # The hosts share one CPU, so a job at the lowest priority would wait for all the others.
    common = ("--collector", address, "--settle", _SETTLE, "--worker-priority", "usual")
    agents = []
    for name, builder in builders.items():
        if builder.process.wait():
            raise builder.failure("could not be built")
        config = simulated_hosts.write_config(directory, name, python)
        made_up = ["--root", roots[name], "--config", config, "--name", name, "--listen", _ANY_PORT]
        made_up += [f"--label={key}={value}" for key, value in simulated_hosts.LABELS.items()]
        agents.append(serve(name, "apufleet_agent", *common, *made_up))
    real = (*common, "--python", python, *(("--llama-cpp", llama_cpp) if llama_cpp else ()))
    agents.append(
        _on_default_ports(
            lambda http: serve("agent", "apufleet_agent", *real, "--listen", http),
            AGENT_METRICS_PORT,
        )
    )
    for agent in agents:
        agent.wait_for("connected to")
    return Fleet(address, f"{collector.wait_for(_SERVING)[1]}/", [collector, *agents], directory)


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
