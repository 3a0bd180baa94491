"""Advice on the model servers that run here: how to poll them, and how to test them."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from urllib.parse import urlsplit

from apufleet_agent.service_probes.config import Probe
from apufleet_agent.telemetry.model_servers import Server, find_servers

# By recipe, the key of a runtime that tests such a server.
_RUNTIME_KEYS = {"ollama": "ollama", "llama-server": "server", "vllm": "server"}


def runtime_advice(root: Path, but: Iterable[str] = ()) -> list[str]:
    """Return the lines that would make a runtime of each running server. It contacts none.

    `but` has the URLs of those that are runtimes already.
    """
    taken = {urlsplit(url).port for url in but}
    servers = [s for s in find_servers(root) if s.recipe in _RUNTIME_KEYS and s.port not in taken]
    recipes = [server.recipe for server in servers]
    return [line for each in servers for line in _as_runtime(each, recipes.count(each.recipe) > 1)]


def _as_runtime(server: Server, one_of_several: bool) -> Iterator[str]:
    key = _RUNTIME_KEYS[server.recipe]
    yield (
        f"{server.recipe} (pid {server.pid}) is running, and was not contacted. To test it, give "
        f"--{key} {_url(server)}, or add this to the config:"
    )
    yield f"  [runtimes.{server.recipe}{f'-{server.port}' * one_of_several}]"
    yield f'  {key} = "{_url(server)}"'
    if key == "ollama":
        yield "A test adds small models to its store, and removes them again."
    else:
        yield "A test sends requests to its loaded model, which displace its cached prompts."
    yield from _obstacles(server, "a test")


def _url(server: Server) -> str:
    only_ipv6 = server.addresses and all(each.version == 6 for each in server.addresses)
    return f"http://{'[::1]' if only_ipv6 else '127.0.0.1'}:{server.port}"


def advice(servers: Sequence[Server], probes: Sequence[Probe]) -> Iterator[str]:
    """Yield lines of advice about the servers that are not polled."""
    taken = {probe.name for probe in probes}
    for server in servers:
        if any(_watches(probe, server) for probe in probes):
            continue
        name = server.recipe if server.recipe not in taken else f"{server.recipe}-{server.port}"
        taken.add(name)
        yield (
            f"{server.recipe} (pid {server.pid}) is not polled. To let the agent see its requests, "
            "add this to the config:"
        )
        yield f"  [probes.{name}]"
        yield f'  recipe = "{server.recipe}"'
        yield f'  url = "{_url(server)}"'
        yield f"  process = {json.dumps(server.process, ensure_ascii=False)}"
        yield from _cautions(server)


def _watches(probe: Probe, server: Server) -> bool:
    # A container's port may be published as another.
    published = not server.addresses and probe.process == server.process
    return probe.url.port == server.port or published


def _cautions(server: Server) -> Iterator[str]:
    if server.recipe == "ollama":
        yield "Polling keeps no model loaded. Ollama may show requests only when the last one ends."
    elif server.is_router:
        yield "It is a router. Polling loads no model, and leaves out those that can sleep."
    else:
        yield "It was not contacted. Polling can wake a sleeping model, or keep one from sleeping."
    if server.recipe == "llama-server":
        has = "has" if "--metrics" in server.arguments else "lacks"
        yield f"llama-server needs --metrics, which its command line {has}."
    yield from _obstacles(server, "polling")


def _obstacles(server: Server, purpose: str) -> Iterator[str]:
    if any(argument.startswith("--api-key") for argument in server.arguments):
        yield "It has an API key: put that in a file, and name the file as token_file."
    if not server.addresses:
        yield f"No listener is seen on {server.port}. For a container, use its published port."
    elif not any(each.is_loopback or each.is_unspecified for each in server.addresses):
        yield f"It listens only on {server.addresses[0]}, and {purpose} needs it on loopback too."
