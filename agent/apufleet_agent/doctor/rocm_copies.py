"""Finds the host's copies of ROCm: those installed, and those that GPU clients have mapped.

It reads only names and version files. It loads no library, and does not open the GPU.
"""

import os
import re
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

import msgspec

from apufleet_agent.doctor.facts import Rocm, numbers
from apufleet_agent.telemetry.clients import Process
from apufleet_agent.telemetry.files import list_dir

# A capture holds the outcome in this file, since the paths that led to it are private.
IN_CAPTURE = "apufleet-rocm.json"
_SECONDS = 2
_FILE_BYTES = 1 << 16
_MOST_LINKS = 16
_VERSION = r"[0-9]{1,2}\.[0-9]{1,2}(?:\.[0-9]{1,3})?(?:(?:a|rc)[0-9]{1,8})?"
_HSA, _HIP = "libhsa-runtime64", "libamdhip64"
# A line of /proc/PID/maps. Tools that bundle a library put a hash into its name.
_MAPPED = re.compile(rf" (/.*/(?:{_HSA}|{_HIP})(?:-\w+)?\.so[^/\s]*)( \(deleted\))?$")
# AMD's packages up to 7.2 end a library's name with the release: .so.1.18.70101 is of 7.1.1.
_HSA_RELEASE = re.compile(rf"{_HSA}.*\.so\.1\.[0-9]+\.([1-9])([0-9]{{2}})([0-9]{{2}})\b")
# Other builds of HIP have a build number there, such as .so.7.1.52802.
_HIP_RELEASE = re.compile(rf"{_HIP}.*\.so\.([1-9])\.([0-9])\.(?:\1)0(?:\2)([0-9]{{2}})\b")
_HIP_VERSION = re.compile(rf"{_HIP}.*\.so\.([0-9]{{1,2}}\.[0-9]{{1,2}}|[1-6]\b)")
# Such as /opt/rocm-7.1.1, /opt/rocm/core-7.14, or Nix's HASH-rocm-runtime-6.4.3.
_NAMED = re.compile(rf"(?:.*-)?(?:rocm|core|rocm-runtime|clr|therock-dist-.*)-({_VERSION})(?:-.*)?")
_DISTRIBUTIONS = ("/usr/lib64", "/usr/lib/x86_64-linux-gnu", "/lib/x86_64-linux-gnu", "/lib64")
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
        names = [name for name in list_dir(libraries) if name.startswith((_HSA, _HIP))]
        if version := _filed(libraries.parent) or _release(names):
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
    main = next((match for match in found if _HSA in os.path.basename(match[1])), found[0])
    place = os.path.dirname(os.path.normpath(main[1]))
    names = [os.path.basename(m[1]) for m in found if os.path.dirname(m[1]) == place]
    hips = [match[1] for name in names if (match := _HIP_VERSION.match(name))]
    copy = Rocm(_release(names), hip=next(iter(hips), ""), place=place)
    if place in _DISTRIBUTIONS and not copy.version:
        return replace(copy, distributions=True)
    by_name = _named(place, copy.hip)
    # After an upgrade, the files beside a deleted library are another version's.
    if main[2]:
        return replace(copy, version=copy.version or by_name)
    # The paths of a process in a container are its own.
    libraries = (process / "root" if os.path.isdir(process / "root") else root) / place[1:]
    packages = _packages(libraries)
    filed = packages.get("rocm-sdk-core") or _filed(libraries.parent)
    if libraries.parent.name == "torch":
        filed = _first(rf"\+rocm({_VERSION})", packages.get("torch", ""))
    return replace(
        copy,
        version=copy.version or filed or by_name,
        chips=_chips(libraries),
        packages=tuple(name for name in packages if name.startswith(("rocm-", "amd-"))),
    )


def _named(place: str, hip: str) -> str:
    """Read a version in a folder's name, unless it is too low to be that of the ROCm inside."""
    named = (m[1] for part in reversed(PurePosixPath(place).parts) if (m := _NAMED.fullmatch(part)))
    return next((each for each in named if numbers(each) >= max((5,), numbers(hip))), "")


def _release(names: Sequence[str]) -> str:
    for pattern in (_HSA_RELEASE, _HIP_RELEASE):
        for name in names:
            if match := pattern.match(name):
                return ".".join(str(int(number)) for number in match.groups())
    return ""


def _filed(prefix: Path) -> str:
    """Read an install's version. Only the manifest has a nightly's date."""
    manifest = _text(prefix / "share/therock/therock_manifest.json")
    dated = _first(rf'"rocm_package_version": *"({_VERSION})', manifest)
    return dated or _first(rf"\A\s*({_VERSION})", _text(prefix / ".info/version"))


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
