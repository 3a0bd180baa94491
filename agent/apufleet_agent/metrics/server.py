"""The HTTP server behind /metrics.

prometheus-client's own server closes each connection, which adds half again to a scrape's cost.
"""

import logging
import socket
import socketserver
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler

from apufleet.errors import Unavailable
from apufleet.names import Address

log = logging.getLogger(__name__)

_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_INDEX = b'<!doctype html><title>apufleet agent</title><a href="/metrics">Metrics</a>\n'


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 64

    def __init__(self, address: Address, render: Callable[[], bytes]) -> None:
        self.address_family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        self.render = render
        super().__init__(address, _Handler)

    def handle_error(self, request: object, client_address: object) -> None:
        if not isinstance(sys.exception(), OSError):
            log.exception("cannot answer a scrape")


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    protocol_version = "HTTP/1.1"
    # With it on, each response on a kept-alive connection waits 40 ms.
    disable_nagle_algorithm = True
    # Seconds after which an idle connection, and its thread, end. Above any usual scrape interval.
    timeout = 150

    def do_GET(self) -> None:
        match self.path.partition("?")[0]:
            case "/metrics":
                self._answer(_METRICS_TYPE, self.server.render())
            case "/":
                self._answer("text/html; charset=utf-8", _INDEX)
            case _:
                self.send_error(HTTPStatus.NOT_FOUND)

    do_HEAD = do_GET

    def _answer(self, content_type: str, body: bytes) -> None:
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        """Log nothing, since scrapes are routine."""


@contextmanager
def serving(address: Address, render: Callable[[], bytes]) -> Iterator[Address]:
    """Serve in the background, and give the address that was really bound."""
    try:
        server = _Server(address, render)
    except OSError as error:
        raise Unavailable(
            f"cannot serve metrics on {address}: {error.strerror}; choose another with --listen"
        ) from None
    # The thread sleeps until a connection comes, and ends with the process.
    threading.Thread(target=server.serve_forever, args=(None,), name="http", daemon=True).start()
    with server:
        yield Address(address.host, server.socket.getsockname()[1])
