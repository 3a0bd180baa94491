"""One GET from a local server, bounded in time and size."""

import asyncio
import contextlib
import http.client
import socket
from concurrent.futures import ThreadPoolExecutor

from apufleet_agent.config.local_urls import LocalUrl
from apufleet_agent.service_probes.config import Probe
from apufleet_checks.llm.servers import own_traffic

# ComfyUI's queue holds whole workflows, and vLLM's metrics many histograms.
MAX_BYTES = 4 << 20
LATE = "does not answer in time"
# A thread cannot be stopped while it connects, and the agent waits for it to exit.
_CONNECT_SECONDS = 1
# Not the loop's own, which slow servers would keep from sampling the host. Started on demand.
_THREADS = ThreadPoolExecutor(64, "service probe")
_HINTS = {401: "it wants a valid token", 501: "llama-server needs --metrics"}


class BadAnswer(Exception):
    """A poll gave no count. Of the answer, the text has only the status, so it stays the same."""


class BadStatus(BadAnswer):
    def __init__(self, status: int) -> None:
        why = "redirects are not followed" if 300 <= status < 400 else _HINTS.get(status)
        super().__init__(f"answers with HTTP status {status}" + (f" ({why})" if why else ""))
        self.status = status


class Silence(BadAnswer):
    """The server keeps the poll waiting: it is either hard at work or hung."""


async def fetch(probe: Probe, target: str, deadline: float) -> bytes:
    """Return the body. Raise ConnectionRefusedError if nothing listens, and otherwise BadAnswer.

    The deadline is on the monotonic clock.
    """
    loop = asyncio.get_running_loop()
    try:
        with await loop.run_in_executor(_THREADS, _connect, probe.url) as connected:
            connected.settimeout(None)
            own_traffic.mark(connected)
            try:
                # A socket's own timeout starts again with each byte of an answer that trickles.
                async with asyncio.timeout_at(deadline):
                    return await loop.run_in_executor(
                        _THREADS, _get, connected.dup(), probe, target
                    )
            finally:
                # This ends the thread's read.
                with contextlib.suppress(OSError):
                    connected.shutdown(socket.SHUT_RDWR)
    except ConnectionRefusedError:
        raise
    except TimeoutError:
        raise Silence(LATE) from None
    except (OSError, http.client.IncompleteRead):
        raise BadAnswer("breaks off the connection") from None
    except (http.client.HTTPException, ValueError, OverflowError):
        raise BadAnswer("answers with something that is not HTTP") from None


def _connect(url: LocalUrl) -> socket.socket:
    first, *others = url.addresses
    try:
        return socket.create_connection((first, url.port), _CONNECT_SECONDS)
    except ConnectionRefusedError:
        for address in others:
            # Also where the host has no IPv6.
            with contextlib.suppress(OSError):
                return socket.create_connection((address, url.port), _CONNECT_SECONDS)
        raise


def _get(connected: socket.socket, probe: Probe, target: str) -> bytes:
    """Make one GET, and close the socket. http.client heeds no proxy and follows no redirect."""
    headers = {"Host": probe.url.authority, "Connection": "close", "User-Agent": "apufleet-agent"}
    if probe.token:
        headers["Authorization"] = f"Bearer {probe.token}"
    with connected:
        client = http.client.HTTPConnection(probe.url.addresses[0], probe.url.port)
        client.sock = connected
        client.request("GET", target or "/", headers=headers)
        with client.getresponse() as response:
            if (status := response.status) != 200:
                raise BadStatus(status)
            body = bytearray()
            # `length` is what is still to come, if known. read() has no bound on a negative chunk.
            while len(body) + (response.length or 0) <= MAX_BYTES:
                if more := response.read1(1 << 16):
                    body += more
                elif response.length:
                    raise http.client.IncompleteRead(b"")
                else:
                    return bytes(body)
    raise BadAnswer(f"answers with more than {MAX_BYTES >> 20} MiB")
