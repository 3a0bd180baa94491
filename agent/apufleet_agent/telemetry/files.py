"""Kernel files, any of which may be missing, empty or failing while the GPU resets."""

import os
import re
from pathlib import Path

# A sysfs attribute is at most one page, and must be taken in one read.
_PAGE = 4096


def read_bytes(path: str | Path, limit: int = _PAGE) -> bytes | None:
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.read(descriptor, limit)
        finally:
            os.close(descriptor)
    except OSError:
        return None


def read_text(path: str | Path, limit: int = _PAGE) -> str:
    """Stripped, and empty if unreadable."""
    return (read_bytes(path, limit) or b"").decode(errors="replace").replace("\0", "").strip()


def read_int(path: str | Path) -> int | None:
    return parse_int(read_text(path))


def parse_int(text: str) -> int | None:
    return int(text) if re.fullmatch(r"-?[0-9]{1,20}", text) else None


def list_dir(path: str | Path) -> list[str]:
    try:
        return sorted(os.listdir(path))
    except OSError:
        return []


def parse_table(text: str) -> dict[str, int]:
    """Lines of `key number`, as in KFD's properties, or of `Key: number kB`, as in meminfo."""
    return {
        key: int(value) for key, value in re.findall(r"(?m)^([^\s:]+):? +([0-9]{1,20})\b", text)
    }
