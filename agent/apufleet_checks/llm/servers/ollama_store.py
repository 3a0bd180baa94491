"""Puts our models into Ollama's store, and leaves the store and the loaded models as they were.

The agent calls `restore` and `sweep` too, for a worker that was killed.
"""

import contextlib
import hashlib
import re
import time
from collections.abc import Mapping
from datetime import datetime
from http import HTTPStatus
from pathlib import Path
from typing import Any

from apufleet_checks import marked
from apufleet_checks.llm.servers import ledger
from apufleet_checks.llm.servers.endpoint import Endpoint, Refused, reading

# Our models are tagged with the mark of their worker.
_OURS = re.compile(r"apufleet-[\w.-]+:(apufleet-worker-[0-9a-f]{16}-[\w-]+)")
_UNLOAD_SECONDS = 10
_LOAD_SECONDS = 300
# After this long, as after a reboot, the owner would not expect a model to come back.
_RELOAD_WITHIN = 600
# Ollama shows "never" as an expiry in 292 years.
_FOR_EVER = 100 * 365 * 86400


def name_for(model: str, ledger_path: Path) -> str:
    return f"apufleet-{model}:{ledger_path.stem}"


def is_ours(name: str) -> bool:
    return bool(_OURS.fullmatch(name))


def listed(ollama: Endpoint, path: str) -> dict[str, dict[str, Any]]:
    """Return the models by name: the loaded ones of /api/ps, or the stored ones of /api/tags."""
    with reading(f"Ollama's {path}"):
        return {each["name"]: each for each in ollama.call(path)["models"] or ()}


def residents(ollama: Endpoint) -> dict[str, dict[str, Any]]:
    return {name: each for name, each in listed(ollama, "/api/ps").items() if not is_ours(name)}


def upload(ollama: Endpoint, name: str, file: Path, ledger_path: Path) -> None:
    hashed = hashlib.sha256()
    with file.open("rb") as content:
        while chunk := content.read(1 << 20):
            hashed.update(chunk)
    digest = f"sha256:{hashed.hexdigest()}"
    with ledger.amending(ledger_path) as entries:
        entries.uploads[name] = digest
    ollama.call(f"/api/blobs/{digest}", file, _LOAD_SECONDS)
    _create(ollama, name, digest)


def unload(ollama: Endpoint, name: str) -> None:
    """Wait until it has gone, so that its memory is free and the next load is a fresh one."""
    with contextlib.suppress(Refused):
        ollama.call("/api/generate", {"model": name, "keep_alive": 0, "stream": False})
        until = time.monotonic() + _UNLOAD_SECONDS
        while name in listed(ollama, "/api/ps") and time.monotonic() < until:
            time.sleep(0.02)


def restore(ollama: Endpoint, ledger_path: Path) -> None:
    """Undo all that a ledger lists. If this raises, the ledger keeps it for another try."""
    if (owed := ledger.read(ledger_path)).is_settled:
        return
    is_recent = time.time() - ledger_path.stat().st_mtime < _RELOAD_WITHIN
    for name, digest in owed.uploads.items():
        _remove(ollama, name, digest)
    for name in owed.loaded if is_recent else ():
        unload(ollama, name)
    for model in missing(ollama, owed) if is_recent else ():
        with ledger.amending(ledger_path) as entries:
            entries.used.append(model["name"])
        _reload(ollama, model)
    with ledger.amending(ledger_path) as entries:
        entries.uploads, entries.loaded, entries.displaced = {}, [], []


def sweep(ollama: Endpoint, directory: Path) -> None:
    """Undo what any worker that has gone has left, even one whose ledger is lost."""
    for path in ledger.abandoned(directory):
        restore(ollama, path)
        path.unlink(missing_ok=True)
    for name in listed(ollama, "/api/tags"):
        if (ours := _OURS.fullmatch(name)) and not marked.family(ours[1]):
            _remove(ollama, name, "")


def missing(ollama: Endpoint, owed: ledger.Ledger) -> list[dict[str, Any]]:
    """Return the models that we have pushed out, unless a user has loaded another since."""
    before, now = {model["name"]: model for model in owed.displaced}, residents(ollama)
    if now.keys() - before.keys() - set(owed.loaded):
        return []
    gone = (each for name, each in before.items() if name not in (*now, *owed.spared))
    return [each for each in gone if _seconds_left(each) > 1]


def _create(ollama: Endpoint, name: str, digest: str) -> None:
    request = {"model": name, "files": {"model.gguf": digest}, "stream": False}
    ollama.call("/api/create", request, _LOAD_SECONDS)


def _remove(ollama: Endpoint, name: str, digest: str) -> None:
    if digest and name not in listed(ollama, "/api/tags"):
        # A blob can be deleted only with a model that is made of it. It may never have arrived.
        with contextlib.suppress(Refused):
            _create(ollama, name, digest)
    # A model that is deleted first would stay loaded.
    unload(ollama, name)
    try:
        ollama.call("/api/delete", {"model": name}, method="DELETE")
    except Refused as error:
        if error.status != HTTPStatus.NOT_FOUND:
            raise


def _reload(ollama: Endpoint, model: Mapping[str, Any]) -> None:
    left = _seconds_left(model)
    request = {
        "model": model["name"],
        "keep_alive": -1 if left > _FOR_EVER else f"{max(left, 1):.0f}s",
        "options": options_of(model) | ({} if model.get("size_vram") else {"num_gpu": 0}),
        "stream": False,
    }
    try:
        ollama.call("/api/generate", request, _LOAD_SECONDS)
    except Refused as error:
        if error.status == HTTPStatus.BAD_REQUEST:
            # It is a model for embeddings.
            ollama.call("/api/embed", request, _LOAD_SECONDS)
        elif error.status != HTTPStatus.NOT_FOUND:
            raise


def options_of(model: Mapping[str, Any]) -> dict[str, int]:
    """Return the options under which a model of /api/ps is not loaded anew."""
    return {"num_ctx": model["context_length"]} if model.get("context_length") else {}


def _seconds_left(model: Mapping[str, Any]) -> float:
    with reading("the expiry in Ollama's /api/ps"):
        # Python 3.10 takes neither nanoseconds nor Z.
        text = re.sub(r"\.\d+", "", model["expires_at"]).replace("Z", "+00:00")
        return datetime.fromisoformat(text).timestamp() - time.time()
