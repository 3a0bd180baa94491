"""A runtime's compiled kernels, kept between jobs within a size limit.

The worker does the pruning because in a container it may be the only one allowed to.
"""

import contextlib
import os
from pathlib import Path

_PLACES = {
    "MIOPEN_CUSTOM_CACHE_DIR": "miopen",
    "MIOPEN_USER_DB_PATH": "miopen-db",
    "AMD_COMGR_CACHE_DIR": "comgr",
    "TRITON_CACHE_DIR": "triton",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "PYTORCH_KERNEL_CACHE_PATH": "torch",
    "CUDA_CACHE_PATH": "cuda",
}


def use(directory: Path, limit: int) -> None:
    """Point each library that the user has not pointed elsewhere into the directory."""
    prune(directory, limit)
    for variable, name in _PLACES.items():
        # With no writable cache, the libraries keep their own defaults.
        with contextlib.suppress(OSError):
            (directory / name).mkdir(parents=True, exist_ok=True)
            os.environ.setdefault(variable, str(directory / name))


def prune(directory: Path, limit: int) -> None:
    """Remove the least recently used files until at most `limit` bytes are left."""
    files = []
    for parent, _, names in os.walk(directory):
        for name in names:
            with contextlib.suppress(OSError):
                status = os.lstat(path := os.path.join(parent, name))
                files.append((max(status.st_atime, status.st_mtime), status.st_size, path))
    excess = sum(size for _, size, _ in files) - limit
    for _, size, path in sorted(files):
        if excess <= 0:
            break
        with contextlib.suppress(OSError):
            os.unlink(path)
            excess -= size
