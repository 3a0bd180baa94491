"""A runtime's part of the fingerprint, read from files. This never imports torch."""

import contextlib
import functools
import importlib.util
import os
import platform
import re
import subprocess
import sys
from importlib.machinery import PathFinder
from pathlib import Path

from apufleet_checks import variables

# Packages that carry the GPU runtime or its kernels.
_PACKAGES = re.compile(
    r"rocm(-.*)?|amd-torch-.*|(pytorch-)?triton(-rocm)?|(py)?aotriton|nvidia-(cublas|cudnn)(-.*)?"
)
_AOTRITON = "libaotriton_v2.so"
_LDD_SECONDS = 20


def components() -> dict[str, str]:
    found = {"python": platform.python_version()}
    if directory := torch_directory():
        found |= _torch_build(directory)
        if aotriton := aotriton_version(directory):
            found["aotriton"] = aotriton
    for entry in sys.path:
        # The directories' names say enough; parsing each package's metadata takes far longer.
        for path in Path(entry).glob("*.dist-info"):
            name, _, version = path.stem.partition("-")
            if _PACKAGES.fullmatch(name := name.lower().replace("_", "-")):
                found.setdefault(f"package.{name}", version)
    if "hip" in found and (version := _text(_system_rocm() / "version").strip()):
        found["rocm.system"] = version
    found |= {f"env.{name}": value for name, value in variables.that_matter(os.environ).items()}
    return found


def device_packages() -> dict[str, str]:
    """What the doctor needs beside the components: torchvision's kernels, and where torch's are."""
    if not (directory := torch_directory()):
        return {}
    found = {}
    for path in directory.parent.glob("amd_torchvision_device_*.dist-info"):
        name, _, version = path.stem.partition("-")
        found[f"package.{name.lower().replace('_', '-')}"] = version
    metadata = "".join(map(_text, directory.parent.glob("torch-*.dist-info/METADATA")))
    names = re.findall(r"(?mi)^Requires-Dist: *(amd[-_]torch[-_]device[-\w]+)", metadata)
    offered = sorted({name.lower().replace("_", "-") for name in names})
    return found | {"torch.device_packages": " ".join(offered)}


def build() -> list[object]:
    """All that compiled kernels depend on: the versions, and the libraries that torch links to."""
    versions = sorted(item for item in components().items() if not item[0].startswith("env."))
    directory = torch_directory()
    libraries = _linked_libraries(directory) if directory else []
    return [*versions, *((path.name, path.stat().st_size) for path in libraries)]


def watched_paths() -> list[str]:
    """Paths whose modification times change when the components do."""
    paths = [*sys.path, sys.executable, str(_system_rocm() / "version")]
    if directory := torch_directory():
        paths.append(str(directory / "version.py"))
        paths += [str(path) for path in _linked_libraries(directory) if _AOTRITON in path.name]
    return paths


def torch_directory() -> Path | None:
    # Import hooks may act on being asked, so they are left for an editable install.
    spec = PathFinder.find_spec("torch")
    if not (spec and spec.origin):
        spec = importlib.util.find_spec("torch")
    return Path(spec.origin).parent if spec and spec.origin else None


def aotriton_version(torch_directory: Path) -> str:
    """From the library's file name, since it does not follow from torch's version.

    A wheel has its own copy, and a distribution's torch links to the system's. The answer is
    "unknown" for a file whose name has no version, and empty where there is none.
    """
    own = list((torch_directory / "lib").glob(f"{_AOTRITON}*"))
    paths = own or _linked_libraries(torch_directory)
    names = [path.name for path in paths if path.name.startswith(_AOTRITON)]
    return max(names, key=len)[len(_AOTRITON) + 1 :] or "unknown" if names else ""


@functools.cache
def _linked_libraries(torch_directory: Path) -> list[Path]:
    """The files that a ROCm torch would load, as the dynamic linker finds them. It runs none."""
    if not (library := torch_directory / "lib/libtorch_hip.so").exists():
        return []
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        listed = subprocess.run(["ldd", library], capture_output=True, timeout=_LDD_SECONDS).stdout
        names = re.findall(r"=> (/.*) \(0x", os.fsdecode(listed))
        return sorted(Path(name).resolve() for name in names)
    return []


def _torch_build(directory: Path) -> dict[str, str]:
    assignment = r"""(?m)^(\w+)\s*(?::[^=\n]+)?=\s*['"]([^'"\n]+)['"]"""
    values = dict(re.findall(assignment, _text(directory / "version.py")))
    names = {"git_version": "torch.commit", "hip": "hip", "rocm": "rocm", "cuda": "cuda"}
    found = {names[key]: value for key, value in values.items() if key in names}
    return {"torch": values.get("__version__", "unknown"), **found}


def _system_rocm() -> Path:
    prefix = Path(os.environ.get("ROCM_PATH", "/opt/rocm"))
    # From 7.9, AMD's packages install below "core".
    return prefix / (".info" if os.path.exists(prefix / ".info") else "core/.info")


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
