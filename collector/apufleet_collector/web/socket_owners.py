"""Which user is at the other end of a TCP connection within this machine, as in sock_diag(7)."""

import socket
import struct

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_TCP_ESTABLISHED = 1
_NO_COOKIE = b"\xff" * 8
# nlmsghdr: length, type, flags, sequence and sender.
_HEADER = struct.Struct("=IHHII")
# inet_diag_msg: the state and, after the socket's id and three counters, its uid.
_ANSWER = struct.Struct("=xB2x48x12xI")


def uid_of(client: tuple[str, int], server: tuple[str, int]) -> int | None:
    """Return the owner of the client's socket, or None if no such socket is connected here."""
    family = socket.AF_INET6 if ":" in client[0] else socket.AF_INET
    ends = (socket.inet_pton(family, host) for host, _ in (client, server))
    wanted = struct.pack("!HH16s16s4x", client[1], server[1], *ends) + _NO_COOKIE
    request = struct.pack("=BB2xI", family, socket.IPPROTO_TCP, 1 << _TCP_ESTABLISHED) + wanted
    length = _HEADER.size + len(request)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.settimeout(5)
        kernel.send(_HEADER.pack(length, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0) + request)
        answer = kernel.recv(4096)
    if _HEADER.unpack_from(answer)[1] != _SOCK_DIAG_BY_FAMILY:
        return None
    state, uid = _ANSWER.unpack_from(answer, _HEADER.size)
    # A closed socket shows as root's, and with no match the kernel offers a listener on that port.
    return uid if state == _TCP_ESTABLISHED else None
