"""A runtime's part of the fingerprint, read from files. This never imports torch."""

import importlib.util
import os
import platform
import re
import sys
from importlib.machinery import PathFinder
from pathlib import Path

from apufleet_checks import variables

# Packages that carry the GPU runtime or its kernels.
_PACKAGES = re.compile(
    r"rocm(-.*)?|amd-torch-.*|(pytorch-)?triton(-rocm)?|(py)?aotriton|nvidia-(cublas|cudnn)(-.*)?"
)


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


def watched_paths() -> list[str]:
    """Paths whose modification times change when the components do."""
    paths = [*sys.path, sys.executable, str(_system_rocm() / "version")]
    if directory := torch_directory():
        paths.append(str(directory / "version.py"))
    return paths


def torch_directory() -> Path | None:
    # Import hooks may act on being asked, so they are left for an editable install.
    spec = PathFinder.find_spec("torch")
    if not (spec and spec.origin):
        spec = importlib.util.find_spec("torch")
    return Path(spec.origin).parent if spec and spec.origin else None


def aotriton_version(torch_directory: Path) -> str:
    """From the library's file name, since it does not follow from torch's version."""
    prefix = "libaotriton_v2.so."
    names = [path.name for path in (torch_directory / "lib").glob(f"{prefix}*")]
    return max(names, key=len, default="").removeprefix(prefix)


def _torch_build(directory: Path) -> dict[str, str]:
    assignment = r"""(?m)^(\w+)\s*(?::[^=\n]+)?=\s*['"]([^'"\n]+)['"]"""
    values = dict(re.findall(assignment, _text(directory / "version.py")))
    names = {"git_version": "torch.commit", "hip": "hip", "rocm": "rocm", "cuda": "cuda"}
    found = {names[key]: value for key, value in values.items() if key in names}
    return {"torch": values.get("__version__", "unknown"), **found}


def _system_rocm() -> Path:
    return Path(os.environ.get("ROCM_PATH", "/opt/rocm"), ".info")


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
