"""Finds model servers that a probe could watch. It never contacts one, which could wake a model."""

import contextlib
import ipaddress
import json
import os
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from apufleet_agent.service_probes.config import RECIPES, Probe
from apufleet_agent.telemetry.files import list_dir, read_bytes, read_text

_SEARCH_SECONDS = 2
_COMMAND_BYTES = 1 << 15
_CANDIDATE = re.compile(r"llama-server|ollama|vllm|python[0-9.]*|pt_main_thread")
# These start llama-server for each model, on a port that changes.
_LAUNCHERS = re.compile(r"llama-server|lemon.*|ollama")
_OLLAMA_PORT = re.compile(r"(?:^|\0)OLLAMA_HOST=[^\0]*:([0-9]{1,5})/?(?=\0|$)")
# What gives llama-server a model: an option, a built-in preset or a variable.
_MODEL_OPTION = re.compile(
    r"-m|-mu|-hfr?|-dr|--model(-url)?|--(hf|docker)-repo|--fim-.*|--(?!spec-).*-default"
)
_MODEL_VARIABLE = re.compile(rb"(?:^|\0)LLAMA_ARG_(MODEL|MODEL_URL|HF_REPO|DOCKER_REPO)=[^\0]")
# A line of /proc/net/tcp in the state LISTEN: its address, port and inode.
_LISTENER = re.compile(
    r"(?m)^ *\d+: ([0-9A-F]{8}|[0-9A-F]{32}):([0-9A-F]{4}) \S+ 0A(?: +\S+){5} +(\d+)"
)

_Address = ipaddress.IPv4Address | ipaddress.IPv6Address
# By inode.
_Listeners = Mapping[str, tuple[_Address, int]]


@dataclass(frozen=True)
class Server:
    recipe: str
    pid: int
    process: str
    port: int
    # What listens on that port here. Empty for a server in a network of its own.
    addresses: Sequence[_Address]
    arguments: Sequence[str]
    is_router: bool


def find_servers(root: Path) -> list[Server]:
    """Find model servers, in a thread that can be left behind.

    A hung process blocks the reading of its arguments.
    """
    found: list[Server] = []

    def search() -> None:
        listeners = _listeners(root)
        pids = sorted(int(name) for name in list_dir(root / "proc") if name.isdecimal())
        for pid in pids:
            server = _server(root, pid, listeners)
            # A server's forked children have its arguments.
            if server and not any(
                (s.recipe, s.port) == (server.recipe, server.port) for s in found
            ):
                found.append(server)

    searcher = threading.Thread(target=search, name="find servers", daemon=True)
    searcher.start()
    searcher.join(_SEARCH_SECONDS)
    return list(found)


def advice(servers: Sequence[Server], probes: Sequence[Probe]) -> Iterator[str]:
    """Yield lines of advice about the servers that are not polled."""
    taken = {probe.name for probe in probes}
    for server in servers:
        if any(_watches(probe, server) for probe in probes):
            continue
        name = server.recipe if server.recipe not in taken else f"{server.recipe}-{server.port}"
        taken.add(name)
        only_ipv6 = server.addresses and all(each.version == 6 for each in server.addresses)
        yield (
            f"{server.recipe} (pid {server.pid}) is not polled. To let the agent see its requests, "
            "add this to the config:"
        )
        yield f"  [probes.{name}]"
        yield f'  recipe = "{server.recipe}"'
        yield f'  url = "http://{"[::1]" if only_ipv6 else "127.0.0.1"}:{server.port}"'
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
    if any(argument.startswith("--api-key") for argument in server.arguments):
        yield "It has an API key: put that in a file, and name the file as token_file."
    if not server.addresses:
        yield f"No listener is seen on {server.port}. For a container, use its published port."
    elif not any(each.is_loopback or each.is_unspecified for each in server.addresses):
        yield f"It listens only on {server.addresses[0]}, and polling needs it on loopback too."


def _server(root: Path, pid: int, listeners: _Listeners) -> Server | None:
    directory = root / f"proc/{pid}"
    if not _CANDIDATE.fullmatch(name := read_text(directory / "comm")):
        return None
    line = read_bytes(directory / "cmdline", _COMMAND_BYTES) or b""
    arguments = line.decode(errors="replace").split("\0")
    if not (recipe := _recipe(name, arguments, _link(directory / "cwd"))):
        return None
    parent = re.search(r"(?m)^PPid:\s*(\d+)", read_text(directory / "status"))
    launcher = read_text(root / f"proc/{parent[1]}/comm") if parent else ""
    if recipe == "llama-server" and _LAUNCHERS.fullmatch(launcher):
        return None
    links = {_link(directory / "fd" / each) for each in list_dir(directory / "fd")}
    own = sorted(port for inode, (_, port) in listeners.items() if f"socket:[{inode}]" in links)
    asked = re.findall(r"\0--port[=\0]([0-9]{1,5})(?=\0|$)", "\0".join(arguments))
    if recipe == "ollama" and not own:
        environment = read_bytes(directory / "environ", _COMMAND_BYTES) or b""
        asked = _OLLAMA_PORT.findall(environment.decode(errors="replace"))
    port = int(asked[-1]) if asked else RECIPES[recipe].port
    port = own[0] if own and port not in own else port
    addresses = [address for address, each in listeners.values() if each == port]
    process = RECIPES[recipe].process[:15] if recipe == "vllm" else name
    is_router = recipe == "llama-server" and _is_router(directory, arguments)
    return Server(recipe, pid, process, port, addresses, arguments, is_router)


def _is_router(directory: Path, arguments: Sequence[str]) -> bool:
    """Whether a llama-server was started with no model, as far as can be seen."""
    options = {argument.partition("=")[0].replace("_", "-") for argument in arguments}
    if any(map(_MODEL_OPTION.fullmatch, options)):
        return False
    if (environment := read_bytes(directory / "environ", _COMMAND_BYTES)) is None:
        return bool(options & {"--models-dir", "--models-preset"})
    return not _MODEL_VARIABLE.search(environment)


def _recipe(name: str, arguments: Sequence[str], directory: str) -> str:
    if name == "llama-server":
        return name
    if name == "ollama":
        # Its runners and its command-line client have the same name.
        return name if arguments[1:2] in (["serve"], ["start"]) else ""
    words = [os.path.basename(argument) for argument in arguments]
    if ("vllm" in words and "serve" in words) or "vllm.entrypoints.openai.api_server" in words:
        return "vllm"
    script = next((each for each in arguments if os.path.basename(each) == "main.py"), "")
    return "comfyui" if script and "comfyui" in os.path.join(directory, script).lower() else ""


def _listeners(root: Path) -> _Listeners:
    found = {}
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(OSError):
            text = (root / "proc/net" / table).read_text(errors="replace")
            for address, port, inode in _LISTENER.findall(text):
                # Each group of four bytes is written backwards.
                packed = b"".join(bytes.fromhex(w)[::-1] for w in re.findall(".{8}", address))
                found[inode] = (ipaddress.ip_address(packed), int(port, 16))
    return found


def _link(path: Path) -> str:
    try:
        return os.readlink(path)
    except OSError:
        return ""
