"""Requests to a server on this host. http.client heeds no proxy and follows no redirect."""

import contextlib
import http.client
import json
import socket
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path
from typing import Any

from apufleet_checks.llm.servers import own_traffic
from apufleet_checks.untestable import Untestable

# For a question that needs no model.
PATIENCE = 10.0
_MAX_BYTES = 16 << 20
_MAX_SAID = 300
_HINTS = {HTTPStatus.UNAUTHORIZED: "; name a file with its API key as the runtime's token_file"}


class Trouble(Untestable):
    """A request got no good answer. Whether that shows a fault is for the caller to say."""


class Late(Trouble):
    pass


class Dropped(Trouble):
    pass


class Refused(Trouble):
    def __init__(self, url: str, status: int, said: str) -> None:
        hint = "; redirects are not followed" if status // 100 == 3 else ""
        words = f": {said}" if said else ""
        super().__init__(f"{url} answered {status}{words}{_HINTS.get(status, hint)}")  # type: ignore[call-overload]
        self.status, self.said = status, said


@dataclass(frozen=True)
class Endpoint:
    # The IP addresses to try, in turn.
    addresses: Sequence[str]
    port: int
    authority: str
    # What comes before each path, if anything.
    target: str
    token: str = field(default="", repr=False)

    @property
    def url(self) -> str:
        return f"http://{self.authority}{self.target}"

    def call(
        self, path: str, body: Any = None, seconds: float | None = PATIENCE, method: str = ""
    ) -> Any:
        """Return the JSON answer. `body` is JSON or a file, and `seconds` bounds a silence."""
        with self._answer(path, body, seconds, method) as response:
            text = response.read(_MAX_BYTES)
            if response.length and len(text) < _MAX_BYTES:
                raise http.client.IncompleteRead(b"")
        return self._parse(text or b"null", path)

    def find(self, path: str) -> dict[str, Any]:
        """Return the object at a path that only some kinds of server have, or an empty one."""
        try:
            found = self.call(path)
        except Refused as error:
            if error.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.SERVICE_UNAVAILABLE):
                raise
            return {}
        except _NotJson:
            return {}
        return found if isinstance(found, dict) else {}

    def stream(self, path: str, body: Any) -> Iterator[Any]:
        """Yield each server-sent event as it comes."""
        with self._answer(path, body, None, "") as response:
            while line := response.readline(_MAX_BYTES):
                if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                    yield self._parse(data, path)

    def quote(self, said: object) -> str:
        """Return the server's words for a result. Some repeat the token that they were sent."""
        text = str(said).replace(self.token, "[token]") if self.token else str(said)
        return " ".join(text.split())[:_MAX_SAID]

    @contextlib.contextmanager
    def _answer(
        self, path: str, body: Any, seconds: float | None, method: str
    ) -> Iterator[http.client.HTTPResponse]:
        headers = {"Host": self.authority, "User-Agent": "apufleet", "Connection": "close"}
        if self.token:
            headers["Authorization"] = f"Bearer {self.token}"
        with contextlib.ExitStack() as stack:
            data: Any = None
            if isinstance(body, Path):
                data = stack.enter_context(body.open("rb"))
                headers["Content-Length"] = str(body.stat().st_size)
            elif body is not None:
                data, headers["Content-Type"] = json.dumps(body), "application/json"
            client = http.client.HTTPConnection(self.addresses[0], self.port, blocksize=1 << 20)
            client.sock = stack.enter_context(self._connect())
            client.sock.settimeout(seconds)
            try:
                method = method or ("GET" if body is None else "POST")
                client.request(method, self.target + path, data, headers)
                response = stack.enter_context(client.getresponse())
                if response.status // 100 != 2:
                    said = self.quote(_complaint(response.read(_MAX_BYTES)))
                    raise Refused(self.url, response.status, said)
                yield response
            except TimeoutError:
                raise Late(f"{self.url} does not answer in time") from None
            except (OSError, http.client.IncompleteRead):
                raise Dropped(f"{self.url} broke off the connection") from None
            except http.client.HTTPException:
                raise Trouble(f"{self.url} answers with something that is not HTTP") from None

    def _connect(self) -> socket.socket:
        for address in self.addresses:
            try:
                connected = socket.create_connection((address, self.port), PATIENCE)
            except TimeoutError:
                raise Late(f"{self.url} does not answer in time") from None
            except OSError:
                continue
            connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            own_traffic.mark(connected)
            return connected
        raise Trouble(f"nothing listens at {self.url}; start the server, or correct the URL")

    def _parse(self, text: bytes, path: str) -> Any:
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            raise _NotJson(f"{self.url}{path} answers with something that is not JSON") from None


class _NotJson(Trouble):
    pass


def _complaint(body: bytes) -> object:
    with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):
        error = json.loads(body)["error"]
        return error["message"] if isinstance(error, dict) else error
    return body.decode(errors="replace")


@contextlib.contextmanager
def reading(what: str) -> Iterator[None]:
    """Make an error of an answer that has another form than this code knows."""
    try:
        yield
    except (LookupError, TypeError, AttributeError, ValueError, ZeroDivisionError) as error:
        raise Trouble(f"{what} has an unknown form ({type(error).__name__})") from None
