"""What /proc shows of a running server: its process, its stack, and whether it uses the GPU."""

import asyncio
import contextlib
import functools
import os
import re
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from apufleet_agent.telemetry.files import read_bytes, read_text
from apufleet_agent.telemetry.model_servers import find_listener, find_servers, open_files
from apufleet_checks import marked, rocm_versions, variables

T = TypeVar("T")

_ROOT = Path("/")
_SEARCH_SECONDS = 10
_MAX_BYTES = 4 << 20
# These listen for a server that is elsewhere, as in a container.
_FORWARDERS = re.compile(
    r"docker.*|rootless.*|pasta.*|passt.*|slirp.*|conmon|systemd.*|ssh.*|socat|nginx|caddy|haproxy"
)
_OLLAMA_SETTINGS = re.compile(
    r"OLLAMA_(FLASH_ATTENTION|KV_CACHE_TYPE|VULKAN|LLM_LIBRARY|NEW_ENGINE|NUM_PARALLEL)"
)
# Read by the worker, and no part of the stack.
_OLLAMA_LIMIT = "OLLAMA_MAX_LOADED_MODELS"
_GPU_NODE = re.compile(r"/dev/(dri/|kfd|nvidia|dxg)")
_TOLD_CPU = re.compile(r"\x00((-dev|--device)\x00none|(-ngl|--(n-)?gpu-layers)\x000)(\x00|$)")
_MAPPED = re.compile(r"(?m)^(?:\S+ ){4}(\d+) +(/.*?)( \(deleted\))?$")
_MESA = re.compile(r"libvulkan_(radeon|lvp)\.so")
_MESA_VERSION = re.compile(rb"Mesa (\d+\.\d+\.\d+[-+~.\w]*(?: \(git-[0-9a-f]+\))?)[^-+~.\w]")
_LIBRARY_FOLDERS = ("usr/lib/x86_64-linux-gnu", "usr/lib64", "usr/lib")
# By inode, since a server keeps the library that an upgrade has replaced.
_mesa_versions: dict[tuple[int, str], str] = {}


@dataclass(frozen=True)
class ServerProcess:
    # 0 if it was not found.
    pid: int = 0
    # Those that matter. None if its environment cannot be read.
    variables: dict[str, str] | None = None
    components: dict[str, str] = field(default_factory=dict)
    # Paths whose modification times change when the components do.
    watch: list[str] | None = None
    # None if that cannot be told, and otherwise with what tells it.
    uses_gpu: bool | None = None
    evidence: str = ""


async def locate(port: int, is_ollama: bool) -> int:
    """Return the pid of the server behind a port, or 0."""
    return await _bounded(lambda: _locate(port, is_ollama)) or 0


async def examine(port: int, is_ollama: bool) -> ServerProcess | None:
    """Return None if reading about the process blocks, as it can while that hangs."""
    return await _bounded(lambda: _examine(_locate(port, is_ollama), is_ollama))


async def _bounded(read: Callable[[], T]) -> T | None:
    """Read in a thread that can be left behind."""
    result: Future[T] = Future()

    def work() -> None:
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(read())
            except Exception as error:
                result.set_exception(error)

    threading.Thread(target=work, name="examine server", daemon=True).start()
    with contextlib.suppress(TimeoutError):
        return await asyncio.wait_for(asyncio.wrap_future(result), _SEARCH_SECONDS)
    return None


def _locate(port: int, is_ollama: bool) -> int:
    holder = find_listener(_ROOT, port)
    if holder and not _FORWARDERS.fullmatch(_name(holder)):
        return holder
    recipes = ("ollama",) if is_ollama else ("llama-server", "vllm")
    servers = [each for each in find_servers(_ROOT) if each.recipe in recipes]
    # A container's port may be published as another.
    found = [each for each in servers if each.port == port] or [
        each for each in servers if not shares_network(each.pid)
    ]
    return found[0].pid if len(found) == 1 else 0


def shares_network(pid: int) -> bool:
    """Each network namespace has files of its own, which anyone may look at."""
    with contextlib.suppress(OSError):
        return os.stat(f"/proc/{pid}/net/tcp").st_ino == os.stat("/proc/self/net/tcp").st_ino
    return False


def _examine(pid: int, is_ollama: bool) -> ServerProcess:
    if not pid:
        return ServerProcess()
    directory = Path(f"/proc/{pid}")
    known = _variables(directory)
    components = {f"env.{name}": value for name, value in (known or {}).items()}
    components.pop(f"env.{_OLLAMA_LIMIT}", None)
    if not is_ollama:
        components |= _mapped_versions(pid)
        return ServerProcess(pid, known, components, [str(directory)], *_gpu_use(pid))
    libraries = _ollamas_libraries(directory)
    components |= _versions((str(path), _mesa_in_file(path)) for path in libraries)
    return ServerProcess(pid, known, components, [str(directory), *map(str, libraries)])


def _variables(directory: Path) -> dict[str, str] | None:
    if not (text := read_bytes(directory / "environ", _MAX_BYTES)):
        return None
    pairs = (entry.partition("=") for entry in text.decode(errors="replace").split("\0"))
    environment = {name: value for name, _, value in pairs if value}
    return variables.that_matter_to_llama(environment) | {
        name: value
        for name, value in sorted(environment.items())
        if _OLLAMA_SETTINGS.fullmatch(name) or name == _OLLAMA_LIMIT
    }


def _mapped_versions(pid: int) -> dict[str, str]:
    """Only the server's own process counts, since its children come and go with their models."""
    maps = (read_bytes(f"/proc/{pid}/maps", _MAX_BYTES) or b"").decode(errors="replace")
    found = []
    for inode, path, deleted in sorted(set(_MAPPED.findall(maps))):
        key = (pid, inode)
        if _MESA.search(path) and not deleted and key not in _mesa_versions:
            _mesa_versions[key] = _mesa_in_file(Path(f"/proc/{pid}/root{path}"))
        found.append((path, _mesa_versions.get(key, "replaced on disk")))
    return _versions(found)


def _ollamas_libraries(directory: Path) -> list[Path]:
    """Return the files that a runner would load, since only a runner has them mapped."""
    with contextlib.suppress(OSError):
        root = directory / "root"
        program = root / os.readlink(directory / "exe").lstrip("/")
        own = program.parent.parent / "lib/ollama"
        found = sorted(own.glob("rocm*/libamdhip64.so.*"), key=lambda path: len(path.name))[-1:]
        folders = [root / folder for folder in _LIBRARY_FOLDERS]
        if not found and any(own.glob("**/libggml-hip.so")):
            found = sorted((root / "opt/rocm/lib").glob("libamdhip64.so.*.*"))[-1:]
        if any(own.glob("**/libggml-vulkan.so")):
            found += [path for each in folders for path in each.glob("libvulkan_radeon.so")][:1]
        return found
    return []


def _versions(libraries: Iterable[tuple[str, str]]) -> dict[str, str]:
    """`libraries` are paths, each with the version of Mesa that it has if it is Mesa's."""
    found: dict[str, str] = {}
    for path, mesa in libraries:
        place, name = os.path.split(path)
        if hip := rocm_versions.hip_in_names([name]):
            release = rocm_versions.in_names([name]) or rocm_versions.in_folder(place, hip)
            found |= {"hip": hip, "rocm": release or "unknown"}
        elif _MESA.search(path) and mesa:
            found["mesa"] = mesa
        elif "amdvlk" in name:
            found["amdvlk"] = "loaded"
    return found


def _mesa_in_file(path: Path) -> str:
    with contextlib.suppress(OSError):
        if _MESA.search(path.name):
            return _search_mesa(path, path.stat().st_ctime_ns)
    return ""


@functools.lru_cache(8)
def _search_mesa(path: Path, changed_at: int) -> str:
    with path.open("rb") as file:
        tail = b""
        while chunk := file.read(1 << 20):
            if found := _MESA_VERSION.search(tail + chunk):
                return found[1].decode()
            tail = chunk[-128:]
    return ""


def _gpu_use(pid: int) -> tuple[bool | None, str]:
    family = marked.with_descendants([pid])
    engines = [each for each in family if re.match("llama-server|VLLM::", _name(each))]
    lines = [read_text(f"/proc/{each}/cmdline", _MAX_BYTES) for each in engines]
    if lines and all(map(_TOLD_CPU.search, lines)):
        return False, "its command line keeps the model off the GPU"
    files = [open_files(Path(f"/proc/{each}")) for each in family]
    if any(_GPU_NODE.match(name) for names in files for name in names):
        return True, "it has the GPU open, but how much of the model is there cannot be seen"
    # Any other process may be a proxy for the one that computes.
    return (False, "it has no GPU open") if engines and all(files) else (None, "")


def _name(pid: int) -> str:
    return read_text(f"/proc/{pid}/comm")
