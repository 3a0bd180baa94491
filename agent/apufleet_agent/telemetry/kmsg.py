"""Records of /dev/kmsg, as in the kernel's Documentation/ABI/testing/dev-kmsg."""

import re
from collections.abc import Iterator
from typing import NamedTuple

# The kernel formats a record, with its fields, in a buffer of at most this size.
MAX_RECORD = 8192
# KERN_ERR.
ERROR = 3

_RECORD = re.compile(
    rb"^([0-9]{1,4}),([0-9]{1,18}),([0-9]{1,18}),[^;\n]*;([^\n]*)\n((?: [^\n]*\n)*)", re.MULTILINE
)
_ESCAPE = re.compile(rb"\\x([0-9a-fA-F]{2})")
PCI = r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]"
_DEVICE = re.compile(rf"^ DEVICE=\+pci:({PCI})$".encode(), re.MULTILINE)


class Record(NamedTuple):
    sequence: int
    # On the kernel's clock, which starts at boot and stands still during a suspend.
    seconds: float
    text: str
    # From the DEVICE field. Empty unless that names a PCI device.
    pci: str
    raw: bytes
    # As in syslog: the lower, the graver.
    level: int


def parse(data: bytes) -> Iterator[Record]:
    """Yield the kernel's own records. Any program can write to the log, but not as facility 0."""
    for match in _RECORD.finditer(data):
        if int(match[1]) < 8 and len(match[0]) <= MAX_RECORD:
            text = _ESCAPE.sub(lambda escape: bytes([int(escape[1], 16)]), match[4])
            device = _DEVICE.search(match[5])
            yield Record(
                int(match[2]),
                int(match[3]) / 1e6,
                text.decode(errors="backslashreplace"),
                device[1].decode() if device else "",
                match[0],
                int(match[1]),
            )


def split(data: bytes, *, more: bool) -> tuple[bytes, bytes]:
    """Split the data into what can be parsed now, and a bounded rest to precede the next bytes.

    With `more`, the last record waits too, since its fields may be among the bytes to come.
    """
    end = data.rfind(b"\n") + 1
    if more:
        start = end
        while start and len(data) - start <= MAX_RECORD:
            if data[start : start + 1] not in (b"", b" "):
                break
            start = data.rfind(b"\n", 0, start - 1) + 1
        if len(data) - start <= MAX_RECORD:
            end = start
    # Of a line that is too long, one byte is kept, so that its tail is not taken for a record.
    return data[:end], data[end:] if len(data) - end <= MAX_RECORD else b"?"
