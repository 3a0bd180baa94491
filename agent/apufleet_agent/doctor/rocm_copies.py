"""Finds the host's copies of ROCm: those installed, and those that GPU clients have mapped.

It reads only names and version files. It loads no library, and does not open the GPU.
"""

import os
import re
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from apufleet_agent.doctor.facts import Rocm
from apufleet_agent.telemetry.clients import Process
from apufleet_agent.telemetry.files import list_dir
from apufleet_checks import rocm_versions
from apufleet_checks.rocm_versions import DISTRIBUTIONS, HIP, HSA, VERSION

# A capture holds the outcome in this file, since the paths that led to it are private.
IN_CAPTURE = "apufleet-rocm.json"
_SECONDS = 2
_FILE_BYTES = 1 << 16
_MOST_LINKS = 16
# A line of /proc/PID/maps. Tools that bundle a library put a hash into its name.
_MAPPED = re.compile(rf" (/.*/(?:{HSA}|{HIP})(?:-\w+)?\.so[^/\s]*)( \(deleted\))?$")
_CHIP = re.compile(r"gfx[0-9]+(?:-[0-9])?-generic|gfx[0-9a-f]{3,4}(?![0-9a-z])")


def find_copies(root: Path, clients: Sequence[Process], paths: Iterable[str] = ()) -> list[Rocm]:
    """Find the copies, in a thread that can be left behind: a hung process blocks its map.

    `paths` are values of ROCM_PATH beside our own.
    """
    if captured := _captured(root):
        return captured
    installed: list[Rocm] = []
    users = [client for client in clients if client.uses_kfd]
    mapped: dict[int, Rocm | None] = {user.pid: Rocm() for user in users}

    def search() -> None:
        places = ("/opt/rocm", os.environ.get("ROCM_PATH", ""), *paths)
        for place in dict.fromkeys(_resolve(root, each) for each in places if each.startswith("/")):
            if copy := _installed(root, place):
                installed.append(copy)
        for user in users:
            mapped[user.pid] = _mapped(root, user.pid)

    searcher = threading.Thread(target=search, name="find ROCm", daemon=True)
    searcher.start()
    searcher.join(_SECONDS)
    return _joined(list(installed), users, dict(mapped))


def _captured(root: Path) -> list[Rocm]:
    try:
        return msgspec.json.decode(_text(root / IN_CAPTURE), type=list[Rocm])
    except msgspec.MsgspecError:
        return []


def _joined(
    installed: Sequence[Rocm], users: Sequence[Process], mapped: Mapping[int, Rocm | None]
) -> list[Rocm]:
    """List each copy once, with all its clients."""
    clients: dict[Rocm, dict[int, str]] = {}
    for user in users:
        if copy := mapped[user.pid]:
            clients.setdefault(copy, {})[user.pid] = user.name
    return [*(replace(copy, clients=tuple(c.items())) for copy, c in clients.items()), *installed]


def _installed(root: Path, place: str) -> Rocm | None:
    # From 7.9, AMD's packages go in /opt/rocm/core-X.Y, and "core" links to the one in use.
    cores = [name for name in list_dir(root / place[1:]) if re.fullmatch(r"core-[0-9.]+", name)]
    # Without a link, the newest is the likeliest to be in use.
    parent, _, last = place.rpartition("/")
    beside = [
        n for n in list_dir(root / parent[1:]) if re.fullmatch(rf"{re.escape(last)}-[0-9.]+", n)
    ]
    cores, beside = (sorted(each, key=_version_of, reverse=True) for each in (cores, beside))
    versioned = [f"{parent}/{name}" for name in beside]
    for prefix in (f"{place}/core", place, *(f"{place}/{name}" for name in cores), *versioned):
        real = _resolve(root, prefix)
        libraries = root / real[1:] / "lib"
        # An uninstall can leave empty folders behind, whose names say nothing.
        names = [name for name in list_dir(libraries) if name.startswith((HSA, HIP))]
        if version := _filed(libraries.parent) or rocm_versions.in_names(names):
            return Rocm(version, place=real, chips=_chips(libraries))
    return None


def _version_of(folder: str) -> list[int]:
    return [int(number) for number in re.findall(r"[0-9]{1,9}", folder)]


def _mapped(root: Path, pid: int) -> Rocm | None:
    """Return the copy that a process uses. An empty one is unknown, and None is none."""
    process = root / f"proc/{pid}"
    try:
        with (process / "maps").open(errors="replace") as lines:
            found = [m for line in lines if ".so" in line and (m := _MAPPED.search(line))]
    except (FileNotFoundError, ProcessLookupError):
        return None
    except OSError:
        return Rocm()
    if not found:
        return None
    # What talks to the kernel is the HSA library, which people swap for a newer one.
    main = next((match for match in found if HSA in os.path.basename(match[1])), found[0])
    place = os.path.dirname(os.path.normpath(main[1]))
    names = [os.path.basename(m[1]) for m in found if os.path.dirname(m[1]) == place]
    copy = Rocm(rocm_versions.in_names(names), hip=rocm_versions.hip_in_names(names), place=place)
    if place in DISTRIBUTIONS and not copy.version:
        return replace(copy, distributions=True)
    by_name = rocm_versions.in_folder(place, copy.hip)
    # After an upgrade, the files beside a deleted library are another version's.
    if main[2]:
        return replace(copy, version=copy.version or by_name)
    # The paths of a process in a container are its own.
    libraries = (process / "root" if os.path.isdir(process / "root") else root) / place[1:]
    packages = _packages(libraries)
    filed = packages.get("rocm-sdk-core") or _filed(libraries.parent)
    if libraries.parent.name == "torch":
        filed = _first(rf"\+rocm({VERSION})", packages.get("torch", ""))
    return replace(
        copy,
        version=copy.version or filed or by_name,
        chips=_chips(libraries),
        packages=tuple(name for name in packages if name.startswith(("rocm-", "amd-"))),
    )


def _filed(prefix: Path) -> str:
    manifest = _text(prefix / "share/therock/therock_manifest.json")
    return rocm_versions.in_files(manifest, _text(prefix / ".info/version"))


def _packages(libraries: Path) -> dict[str, str]:
    """Return the versions of the Python packages beside a wheel's libraries, by name."""
    if not re.fullmatch("torch|_rocm_sdk_.*", libraries.parent.name):
        return {}
    names = (re.fullmatch(r"(\w+)-(.*)\.dist-info", n) for n in list_dir(libraries.parent.parent))
    return {match[1].lower().replace("_", "-"): match[2] for match in names if match}


def _chips(libraries: Path) -> tuple[str, ...]:
    """Name the chips that rocBLAS has kernels for."""

    def names() -> Iterator[str]:
        yield from list_dir(libraries / "rocblas/library")
        yield from (name for name in list_dir(libraries.parent / ".kpack") if "blas" in name)

    return tuple(sorted({chip for name in names() for chip in _CHIP.findall(name)}))


def _resolve(root: Path, path: str) -> str:
    """Follow a path's last link, keeping an absolute one under the root."""
    path = "/" + os.path.normpath(path).lstrip("/")
    for _ in range(_MOST_LINKS):
        try:
            target = os.readlink(root / path[1:])
        except (OSError, ValueError):
            break
        path = os.path.normpath(os.path.join(os.path.dirname(path), target))
        path = "/" + path.removeprefix(f"{root}/").lstrip("/")
    return path


def _first(pattern: str, text: str) -> str:
    return match[1] if (match := re.search(pattern, text)) else ""


def _text(path: Path) -> str:
    """Read a regular file. A client chooses these paths, so one could be a device or a pipe."""
    if not os.path.isfile(path):
        return ""
    try:
        with path.open(errors="replace") as file:
            return file.read(_FILE_BYTES)
    except OSError:
        return ""
