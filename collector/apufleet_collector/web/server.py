"""The HTTP server, on a thread of its own so that no page holds up the agents' streams."""

import os
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import uvicorn
from starlette.types import ASGIApp

from apufleet.errors import Unavailable
from apufleet.names import Address
from apufleet_collector.access.certificates import Pair

_CONNECTIONS = 256
_STOP_SECONDS = 2


@contextmanager
def served(address: Address, app: ASGIApp, tls: Callable[[], Pair] | None) -> Iterator[Address]:
    """Serve the app while the block runs. Yields the address with its real port."""
    with _listening(address) as listener:
        server = _Server(app, tls)
        thread = threading.Thread(target=server.run, args=([listener],), name="http", daemon=True)
        thread.start()
        try:
            yield address._replace(port=listener.getsockname()[1])
        finally:
            server.should_exit = True
            thread.join(_STOP_SECONDS + 1)


class _Server(uvicorn.Server):
    """Serves whichever certificate `tls` returns at the time."""

    def __init__(self, app: ASGIApp, tls: Callable[[], Pair] | None) -> None:
        self._tls, self._pair = tls, tls() if tls else None
        super().__init__(_config(app, self._pair))

    async def on_tick(self, counter: int) -> bool:
        if self._tls and self.config.ssl and (pair := self._tls()) is not self._pair:
            # An error here would end the server. The next tick tries again.
            with suppress(OSError), _as_file(pair) as path:
                self.config.ssl.load_cert_chain(path)
                self._pair = pair
        return await super().on_tick(counter)


@contextmanager
def _as_file(pair: Pair | None) -> Iterator[str]:
    """OpenSSL reads only files, and the key has no need to be on a disk."""
    with open(os.memfd_create("tls"), "wb", buffering=0) as file:
        file.write(pair.key + pair.chain if pair else b"")
        yield f"/proc/self/fd/{file.fileno()}"


def _listening(address: Address) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        listener = socket.create_server(address, family=family, dualstack_ipv6=address.host == "::")
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise Unavailable(
            f"cannot serve HTTP on {address}: {cause}; choose another --http"
        ) from None
    # Inherited by each connection. Without it, a small response waits 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _config(app: ASGIApp, tls: Pair | None) -> uvicorn.Config:
    with _as_file(tls) as path:
        config = uvicorn.Config(
            app,
            ssl_certfile=path if tls else None,
            ssl_ciphers="ECDHE+AESGCM:ECDHE+CHACHA20",
            loop="asyncio",
            http="h11",
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            limit_concurrency=_CONNECTIONS,
            timeout_graceful_shutdown=_STOP_SECONDS,
        )
        config.load()
    return config
