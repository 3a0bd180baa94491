"""The limits that a process's cgroups set on its memory."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path


def within_cgroup(budget: int, root: Path = Path("/")) -> int:
    """Lower a budget to what a MemoryMax or a pod's limit leaves. Those do not count GTT."""
    return max(min([budget, *_rooms(root)]), 0)


def _rooms(root: Path) -> Iterator[int]:
    with contextlib.suppress(OSError):
        own = Path((root / "proc/self/cgroup").read_text().partition("0::/")[2].strip())
        for group in (root / "sys/fs/cgroup" / each for each in (own, *own.parents)):
            # One with no limit has "max", or no such file. Its cache of files can be dropped.
            with contextlib.suppress(OSError, ValueError):
                held = re.findall(r"(?m)^(?:anon|shmem) (\d+)", (group / "memory.stat").read_text())
                yield int((group / "memory.max").read_text()) - sum(map(int, held))
