"""The URL and the token of a server on this host."""

import ipaddress
import os
import re
from dataclasses import dataclass
from urllib.parse import urlsplit

from apufleet.errors import InvalidInput

_TOKEN_BYTES = 8192
_ROUTE = re.compile(r"/(v1(/models|(/chat)?/completions)?|api/(generate|chat|tags))$")


@dataclass(frozen=True)
class LocalUrl:
    # The IP addresses to try, in turn.
    addresses: tuple[str, ...]
    port: int
    authority: str
    # The path and the query. Empty if the URL has neither.
    target: str


def server_url(text: str, usual_port: int) -> str:
    """Return a model server's URL in one spelling, without the route that clients are given."""
    # A server that listens on every address is reached on loopback too.
    url = parse_url(re.sub(r"^(http://)?0\.0\.0\.0(?![\w.])", "127.0.0.1", text))
    if "?" in url.target:
        raise InvalidInput("has a query; for a key, use token_file")
    has_port = re.search(r":[0-9]+$", url.authority)
    authority = url.authority if has_port else f"{url.authority.rstrip(':')}:{usual_port}"
    return f"http://{authority.lower()}{_ROUTE.sub('', url.target.rstrip('/'))}"


def parse_url(text: str) -> LocalUrl:
    """Read a URL on this host. Errors do not repeat the text, which may hold a password."""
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


def read_token(path: str) -> str:
    if "\0" in path:
        raise InvalidInput("token_file: has a NUL character")
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            content = file.read(_TOKEN_BYTES + 1) or b""
    except OSError as error:
        raise InvalidInput(f"token_file: {path}: {error.strerror}") from None
    token = content.decode("utf-8-sig", errors="replace").strip()
    if len(content) > _TOKEN_BYTES or not re.fullmatch(r"[!-~]+", token):
        raise InvalidInput(f"token_file: {path} must hold one token and nothing else")
    return token
