"""The demo's simulated hosts: their made-up hardware and packages, and the updates they take."""

import json
import shutil
from pathlib import Path

from apufleet_cli.demo import planted

SLOWED, BROKEN = "sim-halo-1", "sim-halo-2"
LABELS = {"simulated": "true"}
# The versions say what they are wherever they are shown, on the page too.
_NEW_KERNEL = "6.19.0-planted-fault"
_OLD_PACKAGE, _NEW_PACKAGE = "rocm_simulated-1.0", "rocm_simulated-1.1+planted.fault"
UPDATES = {
    SLOWED: "gets a new kernel. Planted: a matrix product takes twice as long.",
    BROKEN: "gets a new ROCm package. Planted: some bf16 products lose a term.",
}


def root(directory: Path, host: str) -> Path:
    return directory / "roots" / host


def write_config(directory: Path, host: str, python: str) -> Path:
    """Give a host a torch that has no fault yet, and return its agent's config file."""
    packages = _packages(directory, host)
    (packages / f"{_OLD_PACKAGE}.dist-info").mkdir(parents=True)
    shutil.copy(planted.__file__, packages / "sitecustomize.py")
    (packages / "fault").touch()
    quoted_python, quoted_path = (
        json.dumps(str(p), ensure_ascii=False) for p in (python, packages)
    )
    config = directory / f"{host}.toml"
    config.write_text(
        f'[runtimes.default]\npython = {quoted_python}\ndevice = "cpu"\n'
        f"env = {{ PYTHONPATH = {quoted_path}, OMP_NUM_THREADS = '1' }}\n"
    )
    return config


def update(directory: Path) -> None:
    """Change each host's stack, and plant the fault that comes with it."""
    (_packages(directory, SLOWED) / "fault").write_text(planted.SLOW)
    (root(directory, SLOWED) / "proc/sys/kernel/osrelease").write_text(f"{_NEW_KERNEL}\n")
    packages = _packages(directory, BROKEN)
    (packages / "fault").write_text(planted.WRONG)
    (packages / f"{_OLD_PACKAGE}.dist-info").rename(packages / f"{_NEW_PACKAGE}.dist-info")


def _packages(directory: Path, host: str) -> Path:
    return directory / "packages" / host
