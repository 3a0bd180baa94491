"""A runtime's compiled kernels, kept between jobs within a size limit.

Each build of torch and ROCm has a folder of its own: a kernel that another version compiled can
fault the GPU, and MIOpen does not keep versions apart in a folder that it is given. So has each
user that a container has run as, since one cannot write to another's files.

The worker does the pruning because in a container it may be the only one allowed to.
"""

import contextlib
import hashlib
import os
from pathlib import Path

from apufleet_checks import inventory

_PLACES = {
    "MIOPEN_CUSTOM_CACHE_DIR": "miopen",
    "MIOPEN_USER_DB_PATH": "miopen-db",
    "AMD_COMGR_CACHE_DIR": "comgr",
    "TRITON_CACHE_DIR": "triton",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "PYTORCH_KERNEL_CACHE_PATH": "torch",
    "CUDA_CACHE_PATH": "cuda",
}


class CompiledCases:
    """The ids of the cases that have run with this cache, and so have no kernel left to compile."""

    def __init__(self, directory: Path | None) -> None:
        self._file = directory and directory / "cases.txt"
        self._ids: set[str] = set()
        if self._file:
            with contextlib.suppress(OSError):
                self._ids = set(self._file.read_text("utf-8", "replace").splitlines())

    def __contains__(self, case_id: str) -> bool:
        return case_id in self._ids

    def add(self, case_id: str) -> None:
        if self._file and case_id not in self._ids:
            with contextlib.suppress(OSError), self._file.open("a", encoding="utf-8") as file:
                print(case_id, file=file)
        self._ids.add(case_id)


def is_writable(directory: str) -> bool:
    return os.access(directory, os.W_OK | os.X_OK)


def folder(root: Path, build: object) -> Path:
    return root / hashlib.sha256(ascii((build, os.geteuid())).encode()).hexdigest()[:16]


def use(root: Path, limit: int) -> Path:
    """Point each of torch's libraries into this build's folder, unless the user has chosen one."""
    prune(root, limit)
    directory = folder(root, inventory.build())
    for variable, name in _PLACES.items():
        # With no writable cache, the libraries keep their own defaults.
        with contextlib.suppress(OSError):
            (directory / name).mkdir(parents=True, exist_ok=True)
            os.environ.setdefault(variable, str(directory / name))
    return directory


def prune(directory: Path, limit: int) -> None:
    """Remove the least recently used files until at most `limit` bytes are left."""
    files = []
    for parent, _, names in os.walk(directory):
        # Files that this user cannot remove must not push its own out.
        for name in names if is_writable(parent) else ():
            with contextlib.suppress(OSError):
                status = os.lstat(path := os.path.join(parent, name))
                # A model for timing is mostly a hole.
                size = min(status.st_size, status.st_blocks * 512)
                files.append((max(status.st_atime, status.st_mtime), size, path))
    excess = sum(size for _, size, _ in files) - limit
    for _, size, path in sorted(files):
        if excess <= 0:
            break
        with contextlib.suppress(OSError):
            os.unlink(path)
            excess -= size
