"""A worker's output, read as events and as the end of its stderr, in bounded memory."""

import json
from collections.abc import Iterator
from typing import Any

from apufleet_checks.channel import MARKER, MAX_LINE

_STDERR_TAIL = 4096

Event = dict[str, Any]


class Lines:
    def __init__(self) -> None:
        self._partial = bytearray()
        self._stderr = b""

    @property
    def stderr(self) -> str:
        return self._stderr.decode(errors="replace").replace("\0", "\ufffd").strip()

    def take_stderr(self, data: bytes) -> None:
        self._stderr = (self._stderr + data[-_STDERR_TAIL:])[-_STDERR_TAIL:]

    def take_stdout(self, data: bytes) -> Iterator[Event | None]:
        """Yield the events in the data, with None for a marked line that cannot be read."""
        whole, newline, rest = data.rpartition(b"\n")
        if newline:
            whole, self._partial = bytes(self._partial) + whole, bytearray()
        self._partial += rest[: max(MAX_LINE - len(self._partial), 0)]
        for line in whole.split(b"\n") if MARKER in whole else [whole]:
            if line.startswith(MARKER):
                yield _parse(line[len(MARKER) :])
            elif line:
                self.take_stderr(line + b"\n")


def _parse(line: bytes) -> Event | None:
    try:
        # Protobuf's JSON form has NaN and the infinities as strings.
        event = json.loads(line.decode(errors="replace"), parse_constant=str)
        if b"\\u" in line:
            event = _storable(event)
    except (ValueError, RecursionError):
        return None
    return event if isinstance(event, dict) and "event" in event else None


def _storable(value: Any) -> Any:
    """Replace what protobuf (lone surrogates) or PostgreSQL (NUL) refuses."""
    if isinstance(value, str):
        return value.encode(errors="replace").decode().replace("\0", "\ufffd")
    if isinstance(value, dict):
        return {_storable(key): _storable(item) for key, item in value.items()}
    return list(map(_storable, value)) if isinstance(value, list) else value
