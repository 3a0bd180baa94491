"""The host's open TCP connections, from the kernel's sock_diag(7). Any user may ask."""

import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY = 4, 20
_DUMP_REQUEST, _ERROR, _DONE = 0x301, 2, 3
_ESTABLISHED = 1 << 1
# Attributes, as in linux/inet_diag.h.
_INFO, _TOS, _TCLASS = 2, 5, 6
_HEADER = struct.Struct("=IHHII")
# Of struct inet_diag_msg, the two ports, and its size.
_PORTS, _MESSAGE_BYTES = struct.Struct("!4xHH"), 72
# Of struct tcp_info: last_data_sent, last_data_recv, bytes_acked and bytes_received.
_TCP_INFO = struct.Struct("=44xI4xI64xQQ")


class Connection(NamedTuple):
    """One end of a connection."""

    port: int
    peer_port: int
    traffic_class: int
    # Seconds since data last went out and came in. None if none has.
    sent_ago: float | None
    received_ago: float | None


def read_connections() -> list[Connection] | None:
    """Return None if the kernel does not tell."""
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as link:
            link.settimeout(1)
            return [
                each for kind in (socket.AF_INET, socket.AF_INET6) for each in _dump(link, kind)
            ]
    except (OSError, struct.error, KeyError):
        return None


def _dump(link: socket.socket, family: int) -> Iterator[Connection]:
    wanted = sum(1 << (attribute - 1) for attribute in (_INFO, _TOS, _TCLASS))
    request = struct.pack("=BBBxI48x", family, socket.IPPROTO_TCP, wanted, _ESTABLISHED)
    size = _HEADER.size + len(request)
    link.send(_HEADER.pack(size, _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST, 0, 0) + request)
    while True:
        data = memoryview(link.recv(1 << 16))
        while data:
            size, kind, *_ = _HEADER.unpack_from(data)
            if kind == _ERROR or (kind == _DONE and any(data[_HEADER.size : size])):
                raise OSError("the kernel has no tcp_diag")
            if kind == _DONE:
                return
            yield _parse(data[_HEADER.size : size])
            data = data[_aligned(size) :]


def _parse(message: memoryview) -> Connection:
    attributes, rest = {}, message[_MESSAGE_BYTES:]
    while rest:
        size, kind = struct.unpack_from("=HH", rest)
        attributes[kind], rest = rest[4:size], rest[_aligned(size) :]
    sent, received, bytes_sent, bytes_received = _TCP_INFO.unpack_from(attributes[_INFO])
    port, peer_port = _PORTS.unpack_from(message)
    return Connection(
        port,
        peer_port,
        traffic_class=max(attributes.get(kind, b"\0")[0] for kind in (_TOS, _TCLASS)),
        sent_ago=sent / 1000 if bytes_sent else None,
        received_ago=received / 1000 if bytes_received else None,
    )


def _aligned(size: int) -> int:
    return max((size + 3) & ~3, 4)
