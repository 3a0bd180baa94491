"""A worker's output, read as events and as the end of its stderr, in bounded memory."""

import json
import re
from collections.abc import Iterator
from typing import Any

from apufleet_checks.channel import MARKER, MAX_LINE

_STDERR_TAIL = 4096
_MAX_CAUSE = 600
# What programs print around a cause: a traceback's frames, their usage, and where to find help.
_AROUND_A_CAUSE = re.compile(r'Traceback \(|  File "|    |[Uu]sage:|(Run|See|Try) .* (--help|-h)\b')

Event = dict[str, Any]


class Lines:
    def __init__(self) -> None:
        self._partial = bytearray()
        self._stderr = b""
        # The part of that which `recent_stderr` has yet to return, and what it last returned.
        self._unseen, self._recent = b"", ""

    @property
    def stderr(self) -> str:
        return _as_text(self._stderr)

    def recent_stderr(self) -> str:
        """Return what has come since the last call or, if nothing has, the same again."""
        self._recent, self._unseen = _as_text(self._unseen) or self._recent, b""
        return self._recent

    def take_stderr(self, data: bytes) -> None:
        self._stderr = (self._stderr + data[-_STDERR_TAIL:])[-_STDERR_TAIL:]
        self._unseen = (self._unseen + data[-_STDERR_TAIL:])[-_STDERR_TAIL:]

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


def cause_in(stderr: str) -> str:
    """Say in one line why a program failed. The cause may be on any line of its `stderr`."""
    lines = [line for line in stderr.splitlines() if line.strip()]
    telling = [line for line in lines if not _AROUND_A_CAUSE.match(line)] or lines
    text = "; ".join(line.strip() for line in telling)
    half = _MAX_CAUSE // 2
    return text if len(text) <= _MAX_CAUSE else f"{text[:half]} ... {text[-half:]}"


def _as_text(output: bytes) -> str:
    return output.decode(errors="replace").replace("\0", "\ufffd").strip()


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
