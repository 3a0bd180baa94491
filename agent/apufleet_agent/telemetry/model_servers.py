"""Finds the model servers that run here. It never contacts one, which could wake a model."""

import contextlib
import ipaddress
import os
import re
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from apufleet_agent.telemetry.files import list_dir, read_bytes, read_text

USUAL_PORTS = {"llama-server": 8080, "ollama": 11434, "vllm": 8000, "comfyui": 8188}
# The child of vLLM that opens the GPU, as the kernel cuts its name short.
_VLLM_ENGINE = "VLLM::EngineCor"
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
    # They may hold an API key.
    arguments: Sequence[str] = field(repr=False)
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
    links = open_files(directory)
    own = sorted(port for inode, (_, port) in listeners.items() if f"socket:[{inode}]" in links)
    asked = re.findall(r"\0--port[=\0]([0-9]{1,5})(?=\0|$)", "\0".join(arguments))
    if recipe == "ollama" and not own:
        environment = read_bytes(directory / "environ", _COMMAND_BYTES) or b""
        asked = _OLLAMA_PORT.findall(environment.decode(errors="replace"))
    port = int(asked[-1]) if asked else USUAL_PORTS[recipe]
    port = own[0] if own and port not in own else port
    addresses = [address for address, each in listeners.values() if each == port]
    process = _VLLM_ENGINE if recipe == "vllm" else name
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


def find_listener(root: Path, port: int) -> int | None:
    """Return the process, of whatever kind, that listens on a port, if permissions show it."""
    sockets = {f"socket:[{inode}]" for inode, (_, at) in _listeners(root).items() if at == port}
    pids = sorted(int(name) for name in list_dir(root / "proc") if sockets and name.isdecimal())
    return next((pid for pid in pids if sockets & open_files(root / f"proc/{pid}")), None)


def open_files(directory: Path) -> set[str]:
    """Return what the descriptors of /proc/PID lead to. It is empty if they are hidden."""
    return {_link(directory / "fd" / each) for each in list_dir(directory / "fd")} - {""}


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
