"""Values that many rows share, stored once: fingerprints, catalogues, cases and quantities."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, Table, select

from apufleet.v1.check_pb2 import Catalogue
from apufleet.v1.host_pb2 import Fingerprint
from apufleet_collector.db import cache
from apufleet_collector.db.database import batches, insert_missing
from apufleet_collector.db.schema import catalogues, fingerprints


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def row_ids(
    db: Connection, table: Table, columns: Sequence[str], rows: Sequence[tuple[str | None, ...]]
) -> list[int]:
    """Intern rows of text and return their ids. An index limits text, so the key is a digest."""
    known = cache.get(db, table.name)
    found = {row: known[row] for row in set(rows) if row in known}
    digests = {row: digest(json.dumps(row).encode()) for row in set(rows) - found.keys()}
    ids = _intern(
        db, table, {key: dict(zip(columns, row, strict=True)) for row, key in digests.items()}
    )
    new = {row: ids[key] for row, key in digests.items()}
    cache.put(db, table.name, new)
    found |= new
    return [found[row] for row in rows]


def fingerprint_ids(db: Connection, stacks: Iterable[Fingerprint]) -> dict[str, int]:
    """Intern the fingerprints that have a digest, and return their ids by digest."""
    known = cache.get(db, fingerprints.name)
    by_digest = {stack.digest: stack for stack in stacks if stack.digest}
    ids = {key: known[key] for key in by_digest if key in known}
    rows = {key: {"components": dict(by_digest[key].components)} for key in by_digest.keys() - ids}
    return ids | _intern(db, fingerprints, rows)


def catalogue_id(db: Connection, catalogue: Catalogue) -> int:
    body = catalogue.SerializeToString(deterministic=True)
    [found] = _intern(db, catalogues, {digest(body): {"body": body}}).values()
    return found


def _intern(db: Connection, table: Table, rows: Mapping[str, Mapping[str, Any]]) -> dict[str, int]:
    known = cache.get(db, table.name)
    ids = {key: known[key] for key in rows if key in known}
    if len(ids) == len(rows):
        return ids
    ids = _find(db, table, list(rows))
    # In order, so that two transactions that add the same rows cannot deadlock.
    if missing := sorted(rows.keys() - ids.keys()):
        db.execute(insert_missing(db, table), [{"digest": key, **rows[key]} for key in missing])
        ids |= _find(db, table, missing)
    cache.put(db, table.name, ids)
    return ids


def _find(db: Connection, table: Table, digests: Sequence[str]) -> dict[str, int]:
    query = select(table.c.digest, table.c.id)
    return {
        row.digest: row.id
        for batch in batches(digests)
        for row in db.execute(query.where(table.c.digest.in_(batch)))
    }
