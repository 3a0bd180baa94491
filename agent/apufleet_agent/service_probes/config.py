"""The [probes.NAME] tables of the agent's config, and the recipes that fill them in."""

import dataclasses
import ipaddress
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import msgspec

from apufleet.errors import InvalidInput, quoted, unknown
from apufleet.names import check_name
from apufleet.options import anchored
from apufleet.toml_files import convert

# The kernel keeps this much of a process's name.
_NAME_BYTES = 15
_TOKEN_BYTES = 8192


@dataclass(frozen=True)
class Recipe:
    port: int
    path: str
    process: str
    gauges: tuple[str, ...] = ()
    fields: tuple[str, ...] = ()
    # For a server that has no count: a JSON field whose values a request renews.
    stamps: str = ""


RECIPES = {
    "llama-server": Recipe(
        8080,
        "/metrics",
        "llama-server",
        gauges=("llamacpp:requests_processing", "llamacpp:requests_deferred"),
    ),
    # It lists its loaded models, and puts off the expiry of one when a request to it ends.
    "ollama": Recipe(11434, "/api/ps", "ollama", stamps="models.expires_at"),
    # The GPU is opened by a child of the server, which renames itself.
    "vllm": Recipe(
        8000,
        "/metrics",
        "VLLM::EngineCore",
        gauges=("vllm:num_requests_running", "vllm:num_requests_waiting"),
    ),
    "comfyui": Recipe(8188, "/queue", "python", fields=("queue_running", "queue_pending")),
}


@dataclass(frozen=True)
class LocalUrl:
    # The IP addresses to try, in turn.
    addresses: tuple[str, ...]
    port: int
    authority: str
    # The path and the query. Empty if the URL has neither.
    target: str


@dataclass(frozen=True)
class Probe:
    name: str
    url: LocalUrl
    process: str
    # Only one of these three is set.
    gauges: tuple[str, ...]
    fields: tuple[str, ...]
    stamps: str
    # Whether status 400 means a llama-server router, which wants to be asked about each model.
    may_be_router: bool
    token: str = dataclasses.field(default="", repr=False)


class _Table(msgspec.Struct):
    recipe: str = ""
    url: str = ""
    process: str = ""
    gauges: str | tuple[str, ...] = ()
    fields: str | tuple[str, ...] = ()
    token_file: str = ""


def load_probes(path: Path, tables: Mapping[str, Any], *, tokens: bool = True) -> list[Probe]:
    """Read the server polls from the config. Without `tokens`, token files are left unread."""
    declared = tables.get("probes", {})
    if not isinstance(declared, dict) or not all(isinstance(t, dict) for t in declared.values()):
        raise InvalidInput(f"{path}: probes: give each server a table, as in [probes.llama]")
    probes = []
    for name, written in declared.items():
        table = convert(written, _Table, path, f"probes.{name}")
        try:
            token = _token(anchored(table.token_file, path)) if table.token_file and tokens else ""
            probes.append(_probe(check_name("server", name), table, token))
        except InvalidInput as error:
            raise InvalidInput(f"{path}: probes.{name}: {error}") from None
    return probes


def _probe(name: str, table: _Table, token: str) -> Probe:
    gauges, fields = ((n,) if isinstance(n, str) else n for n in (table.gauges, table.fields))
    text, process, stamps = table.url, table.process, ""
    if recipe := RECIPES.get(table.recipe.lower()):
        text, process = text or f"localhost:{recipe.port}", process or recipe.process
        if not gauges and not fields:
            gauges, fields, stamps = recipe.gauges, recipe.fields, recipe.stamps
    elif table.recipe:
        raise InvalidInput(f"recipe: {unknown('recipe', table.recipe, RECIPES)}")
    if not text:
        raise InvalidInput(f"needs a url, or a recipe: {', '.join(RECIPES)}")
    try:
        url = _parse_url(text)
    except InvalidInput as error:
        raise InvalidInput(f"url: {error}") from None
    if recipe and url.target in ("", "/"):
        url = dataclasses.replace(url, target=recipe.path)
    if bool(gauges) == bool(fields) and not stamps:
        raise InvalidInput("needs either gauges, for Prometheus metrics, or fields, for JSON")
    for gauge in gauges:
        if not re.fullmatch(r"[A-Za-z_:][A-Za-z0-9_:]*", gauge):
            raise InvalidInput(f"gauges: {quoted(gauge)} is not a metric's name, without labels")
    for field in fields:
        if not field.isprintable() or not all(field.split(".")):
            raise InvalidInput(f"fields: {quoted(field)} is not of the form key or key.key")
    if not process:
        raise InvalidInput("needs process, the server's name as `apufleet-agent status` shows it")
    process = process.encode()[:_NAME_BYTES].decode(errors="replace")
    may_be_router = recipe is RECIPES["llama-server"] and url.target == "/metrics" and not fields
    return Probe(name, url, process, gauges, fields, stamps, may_be_router, token)


def _parse_url(text: str) -> LocalUrl:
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


def _token(path: str) -> str:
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
