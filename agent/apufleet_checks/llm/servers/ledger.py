"""What a worker is doing to a server, written before it does so.

The agent reads it to tell our work from a user's, and to undo what a killed worker has left.
"""

import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from apufleet_checks import marked
from apufleet_checks.untestable import Untestable

# Follows the worker's mark in the file's name.
SUFFIX = ".ledger"


@dataclass
class Ledger:
    # The most requests that are open at once.
    requests: int = 0
    # Whether the server is a single llama-server that is awake, so that /slots wakes nothing.
    has_slots: bool = False
    # The rest is for Ollama. By name, the digests of our models that may be in its store.
    uploads: dict[str, str] = field(default_factory=dict)
    # The owner's models that we have asked or loaded, and those of them that are to be unloaded.
    used: list[str] = field(default_factory=list)
    loaded: list[str] = field(default_factory=list)
    # Models that we may have pushed out, as /api/ps listed them.
    displaced: list[dict[str, Any]] = field(default_factory=list)
    # Those that were seen loaded beside ours. If one goes later, that is its user's doing.
    spared: list[str] = field(default_factory=list)

    @property
    def is_settled(self) -> bool:
        return not (self.uploads or self.loaded or self.displaced)


def read(path: Path | None) -> Ledger:
    with contextlib.suppress(OSError, ValueError, TypeError):
        if path:
            return Ledger(**json.loads(path.read_text()))
    return Ledger()


@contextlib.contextmanager
def amending(path: Path) -> Iterator[Ledger]:
    ledger = read(path)
    before = asdict(ledger)
    yield ledger
    if asdict(ledger) != before:
        write_json(path, asdict(ledger))


def abandoned(directory: Path) -> list[Path]:
    """Return the ledgers of the workers that have gone."""
    return [path for path in directory.glob(f"*{SUFFIX}") if not marked.family(path.stem)]


def write_json(path: Path, content: object) -> None:
    """Replace the file whole, since a worker can be killed at any moment."""
    try:
        (new := path.with_suffix(".new")).write_text(json.dumps(content))
        os.replace(new, path)
    except OSError as error:
        raise Untestable(f"cannot write {path}: {error.strerror}") from None
