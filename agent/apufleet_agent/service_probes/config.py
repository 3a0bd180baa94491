"""The [probes.NAME] tables of the agent's config, and the recipes that fill them in."""

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from apufleet.errors import InvalidInput, quoted, unknown
from apufleet.names import check_name
from apufleet.options import anchored
from apufleet.toml_files import convert
from apufleet_agent.config.local_urls import LocalUrl, parse_url, read_token
from apufleet_agent.telemetry.model_servers import USUAL_PORTS

# The kernel keeps this much of a process's name.
_NAME_BYTES = 15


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
        USUAL_PORTS["llama-server"],
        "/metrics",
        "llama-server",
        gauges=("llamacpp:requests_processing", "llamacpp:requests_deferred"),
    ),
    # It lists its loaded models, and puts off the expiry of one when a request to it ends.
    "ollama": Recipe(USUAL_PORTS["ollama"], "/api/ps", "ollama", stamps="models.expires_at"),
    # The GPU is opened by a child of the server, which renames itself.
    "vllm": Recipe(
        USUAL_PORTS["vllm"],
        "/metrics",
        "VLLM::EngineCore",
        gauges=("vllm:num_requests_running", "vllm:num_requests_waiting"),
    ),
    "comfyui": Recipe(
        USUAL_PORTS["comfyui"], "/queue", "python", fields=("queue_running", "queue_pending")
    ),
}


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
            token = (
                read_token(anchored(table.token_file, path)) if table.token_file and tokens else ""
            )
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
        url = parse_url(text)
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
