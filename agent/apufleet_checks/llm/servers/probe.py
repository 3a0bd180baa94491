"""The `probe` check for a running server: what it is, and what can be seen of it."""

from collections.abc import Iterator
from typing import cast

from apufleet_checks import host_load
from apufleet_checks.cases import Case, Plan, Trial
from apufleet_checks.llm.servers.resident_server import ResidentServer
from apufleet_checks.llm.servers.served import Served


def cases(plan: Plan) -> Iterator[Case]:
    yield Case("settings", _settings, brief=True, on_device=False)
    yield Case("host", host_load.judge, brief=True, on_device=False)
    yield Case("device", _device, brief=True)


def _settings(trial: Trial) -> None:
    known = cast(Served, trial.plan.target).process["variables"]
    if known is None:
        trial.message = "the server's environment cannot be read"
        return
    trial.details |= known
    listed = " ".join(f"{name}={value}" for name, value in known.items())
    trial.message = listed or "the server has no variable of ggml, Vulkan or ROCm"


def _device(trial: Trial) -> None:
    """Ollama shows where a model runs only once it is loaded, so `llm` looks at that."""
    server = cast(Served, trial.plan.target)
    trial.details |= (identity := server.identity())
    trial.message = f"Ollama {identity['ollama']}" if "ollama" in identity else identity["server"]
    if not isinstance(server, ResidentServer):
        return
    trial.message += f", with {server.endpoint.quote(server.resident().name)}; {server.place}"
    if trial.plan.on_gpu and server.process["uses_gpu"] is None:
        trial.warnings.append(f"{trial.message}, so a fall back to the CPU shows only in its speed")
