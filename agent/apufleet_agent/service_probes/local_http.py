"""One GET from a server on this host, bounded in time and size. No proxy, no redirect, no DNS."""

import asyncio
import http.client
import io
import ipaddress
import re
from dataclasses import dataclass
from urllib.parse import urlsplit

from apufleet.errors import InvalidInput

# ComfyUI's queue holds whole workflows, and vLLM's metrics many histograms.
MAX_BYTES = 4 << 20
_LENGTH = re.compile(rb"(?i)\r\ncontent-length:[ \t]*([0-9]{1,18})[ \t]*\r\n")


class BadAnswer(Exception):
    """The text repeats nothing that the server sent but its status, so it stays the same."""


@dataclass(frozen=True)
class LocalUrl:
    # Tried in turn.
    addresses: tuple[str, ...]
    port: int
    authority: str
    # The path and the query. Empty if the URL has neither.
    target: str


def parse_url(text: str) -> LocalUrl:
    """Errors do not repeat the text, which may hold a password."""
    if not re.fullmatch(r"[!-~]+", text):
        raise InvalidInput("has a space or a character that must be percent-encoded")
    try:
        parts = urlsplit(text if "://" in text else f"http://{text}")
        port = 80 if parts.port is None else parts.port
    except ValueError:
        raise InvalidInput("is not of the form http://127.0.0.1:PORT/PATH") from None
    if parts.scheme != "http":
        raise InvalidInput("must start with http://")
    if not port:
        raise InvalidInput("has port 0, on which no server listens")
    if "@" in parts.netloc:
        raise InvalidInput("has a user name; for a key, use token_file")
    target = f"{parts.path or '/'}?{parts.query}" if parts.query else parts.path
    return LocalUrl(_loopback(parts.hostname or ""), port, parts.netloc, target)


def _loopback(host: str) -> tuple[str, ...]:
    if host == "localhost":
        return ("127.0.0.1", "::1")
    try:
        if ipaddress.ip_address(host).is_loopback and "%" not in host:
            return (host,)
    except ValueError:
        pass
    raise InvalidInput("must name this host, as localhost, 127.0.0.1 or [::1]")


async def fetch(url: LocalUrl, token: str, timeout: float) -> bytes:
    """The body. Raise ConnectionRefusedError if nothing listens, and otherwise BadAnswer."""
    lines = [f"GET {url.target or '/'} HTTP/1.1", f"Host: {url.authority}", "Connection: close"]
    lines += ["User-Agent: apufleet-agent", *([f"Authorization: Bearer {token}"] if token else [])]
    try:
        async with asyncio.timeout(timeout):
            reader, writer = await _connect(url)
            try:
                writer.write("\r\n".join([*lines, "", ""]).encode())
                return _body(await _receive(reader))
            finally:
                writer.transport.abort()
    except ConnectionRefusedError:
        raise
    except TimeoutError:
        raise BadAnswer("does not answer in time") from None
    except (OSError, EOFError, http.client.IncompleteRead):
        raise BadAnswer("breaks off the connection") from None
    except (http.client.HTTPException, asyncio.LimitOverrunError, ValueError, OverflowError):
        raise BadAnswer("answers with something that is not HTTP") from None


async def _connect(url: LocalUrl) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    first, *others = url.addresses
    try:
        return await asyncio.open_connection(first, url.port)
    except ConnectionRefusedError:
        for address in others:
            try:
                return await asyncio.open_connection(address, url.port)
            except OSError:
                # Also where the host has no IPv6.
                continue
        raise


async def _receive(reader: asyncio.StreamReader) -> bytes:
    head = await reader.readuntil(b"\r\n\r\n")
    body = bytearray()
    if not (length := _LENGTH.search(head)):
        while len(body) <= MAX_BYTES and (more := await reader.read(MAX_BYTES)):
            body += more
    if (int(length[1]) if length else len(body)) > MAX_BYTES:
        raise BadAnswer(f"answers with more than {MAX_BYTES >> 20} MiB")
    return head + (await reader.readexactly(int(length[1])) if length else body)


class _Received(io.BytesIO):
    """Stands in for a socket, so that the standard library parses what has already arrived."""

    def makefile(self, mode: str) -> "_Received":
        return self


def _body(received: bytes) -> bytes:
    response = http.client.HTTPResponse(_Received(received))  # type: ignore[arg-type]
    response.begin()
    if (status := response.status) != 200:
        why = {401: "it wants a valid token", 501: "llama-server needs --metrics"}.get(status)
        why = "redirects are not followed" if 300 <= status < 400 else why
        raise BadAnswer(f"answers with HTTP status {status}" + (f" ({why})" if why else ""))
    return response.read()
