"""Marks apufleet's own connections, so that the agent can tell them from a user's."""

import contextlib
import socket

# The traffic class "lower effort" of RFC 8622. On loopback it changes nothing else.
TRAFFIC_CLASS = 0x04
# Every request to a resident model has this seed, which llama-server shows in /slots.
SEED = 0x61707566


def mark(connected: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connected.setsockopt(socket.IPPROTO_IP, socket.IP_TOS, TRAFFIC_CLASS)
        if connected.family == socket.AF_INET6:
            connected.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_TCLASS, TRAFFIC_CLASS)
