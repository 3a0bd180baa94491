"""The name that a collector has given this host, in place of the one that the agent is given."""

import contextlib
from pathlib import Path

import msgspec

from apufleet.state_dirs import write_atomically

_FILE = "renamed.json"


def present_name(state_dir: Path, given: str) -> str:
    return _read(state_dir).get(given, given)


def note(state_dir: Path, old: str, new: str) -> None:
    # Without the file, the collector tells it again.
    with contextlib.suppress(OSError):
        known = dict.fromkeys([*_read(state_dir), old], new)
        write_atomically(state_dir / _FILE, msgspec.json.encode(known))


def _read(state_dir: Path) -> dict[str, str]:
    try:
        return msgspec.json.decode((state_dir / _FILE).read_bytes(), type=dict[str, str])
    except (OSError, ValueError):
        return {}
