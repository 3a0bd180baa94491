"""Kernel files, any of which may be missing, empty or failing while the GPU resets."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# A file at the top of a made-up tree, by which an agent knows to say that it is simulated.
MARKER = "SIMULATED"
# A sysfs attribute is at most one page, and must be taken in one read.
_PAGE = 4096
_INTEGER = re.compile(r"-?[0-9]{1,20}")
_TABLE_LINE = re.compile(r"(?m)^([^\s:]+):? +([0-9]{1,20})\b")

_recordings: list[dict[str, bytes]] = []


@contextmanager
def recording() -> Iterator[dict[str, bytes]]:
    """Collect what any thread reads, by path, so that a capture cannot miss a source."""
    seen: dict[str, bytes] = {}
    _recordings.append(seen)
    try:
        yield seen
    finally:
        _recordings.pop()


def read_bytes(path: str | Path, limit: int = _PAGE) -> bytes | None:
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            content = os.read(descriptor, limit)
        finally:
            os.close(descriptor)
    except OSError:
        return None
    for seen in _recordings:
        seen[str(path)] = content
    return content


def exists(path: str | Path) -> bool:
    if found := os.path.exists(path):
        for seen in _recordings:
            seen.setdefault(str(path), b"")
    return found


def read_text(path: str | Path, limit: int = _PAGE) -> str:
    """Return a file's text, stripped, or "" if it cannot be read."""
    return (read_bytes(path, limit) or b"").decode(errors="replace").replace("\0", "").strip()


def read_boot_id(root: Path) -> str:
    return read_text(root / "proc/sys/kernel/random/boot_id")


def read_int(path: str | Path) -> int | None:
    return parse_int(read_text(path))


def parse_int(text: str) -> int | None:
    return int(text) if _INTEGER.fullmatch(text) else None


def list_dir(path: str | Path) -> list[str]:
    try:
        return sorted(os.listdir(path))
    except OSError:
        return []


def parse_table(text: str) -> dict[str, int]:
    """Parse lines of `key number`, as in KFD's properties, or `Key: number kB`, as in meminfo."""
    return {key: int(value) for key, value in _TABLE_LINE.findall(text)}
