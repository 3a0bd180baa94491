"""Finding a torch for the demo's workers, and installing one where there is none.

As a script, it makes sure that the running environment has one. `make test` uses that.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from apufleet.errors import InvalidInput, Unavailable

_VERSION = "2.13.0"
# PyPI has only the CUDA build, of several GB, so it comes last.
_PIP_ATTEMPTS = (
    (f"torch=={_VERSION}+cpu",),
    (f"torch=={_VERSION}", "--index-url", "https://download.pytorch.org/whl/cpu"),
    (f"torch=={_VERSION}",),
)
_OLDEST_PYTHON = (3, 10)
_OLDEST_TORCH = (2, 4)
# Importing a broken ROCm torch can hang, so this reads its version file as text.
_LOOK = """
import importlib.util, json, os, sys
spec = importlib.util.find_spec("torch")
path = spec and spec.origin and os.path.join(os.path.dirname(spec.origin), "version.py")
print(json.dumps([sys.version_info[:2], open(path).read() if path else ""]))
"""


@dataclass(frozen=True)
class Torch:
    python: str
    version: str
    is_rocm: bool


def look(python: str) -> Torch:
    """The torch of this interpreter, or InvalidInput that says why it will not do."""
    if not (found := shutil.which(python)):
        raise InvalidInput(f"{python} is not a program; name a Python such as ~/venv/bin/python")
    # Not resolved: a venv's python is a link to one that knows nothing of the venv.
    found = os.path.abspath(found)
    try:
        answer = subprocess.run(
            [found, "-c", _LOOK], cwd="/", stdin=subprocess.DEVNULL, capture_output=True, timeout=60
        )
        release, source = json.loads(answer.stdout.splitlines()[-1])
    except (OSError, subprocess.TimeoutExpired, ValueError, IndexError, TypeError):
        raise InvalidInput(f"{python} does not run as Python 3") from None
    if not (version := re.search(r"^__version__.*['\"]((\d+)\.(\d+).*)['\"]", source, re.M)):
        raise InvalidInput(f"{python} has no torch")
    if tuple(release) < _OLDEST_PYTHON or (int(version[2]), int(version[3])) < _OLDEST_TORCH:
        raise InvalidInput(
            f"{python} has Python {release[0]}.{release[1]} and torch {version[1]}, "
            "and the checks need at least Python 3.10 and torch 2.4"
        )
    return Torch(found, version[1], bool(re.search(r"^hip\b.*= *['\"]", source, re.M)))


def candidates(own_env: Path) -> list[str]:
    """The interpreters that the user may already have a torch in, the likeliest first."""
    active = [os.environ.get(name) for name in ("VIRTUAL_ENV", "CONDA_PREFIX")]
    pythons = [f"{prefix}/bin/python" for prefix in active if prefix]
    return [*pythons, "python3", "python", sys.executable, str(own_env / "bin/python")]


def find(pythons: Iterable[str], *, prefer_rocm: bool) -> Torch | None:
    found = []
    for python in dict.fromkeys(pythons):
        try:
            found.append(look(python))
        except InvalidInput:
            continue
        if found[-1].is_rocm or not prefer_rocm:
            return found[-1]
    return found[0] if found else None


def install(env: Path) -> Torch:
    """Install into this environment, made if need be. A torch that is there is never replaced."""
    python = str(env.absolute() / "bin/python")
    if any(env.glob("lib/python*/site-packages/torch/version.py")):
        return look(python)
    if not (env / "bin/pip").exists() and not _succeeds(sys.executable, "-m", "venv", str(env)):
        raise Unavailable(f"cannot create an environment in {env}; name a torch with --python")
    for attempt in _PIP_ATTEMPTS:
        print(f"Installing into {env}: {' '.join(attempt)}", file=sys.stderr, flush=True)
        if _succeeds(python, "-m", "pip", "install", "--quiet", "--retries", "2", *attempt):
            return look(python)
    raise Unavailable(f"pip could not install torch {_VERSION}; its messages are above")


def has_amd_gpu(root: Path = Path("/")) -> bool:
    return any(root.glob("sys/bus/pci/drivers/amdgpu/*:*"))


def _succeeds(*command: str) -> bool:
    return subprocess.run(command, stdin=subprocess.DEVNULL, stdout=sys.stderr).returncode == 0


if __name__ == "__main__":
    try:
        install(Path(sys.prefix))
    except (InvalidInput, Unavailable) as error:
        sys.exit(f"Error: {error}")
