"""One spec, resolved against what each of several hosts can run."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from sqlalchemy import Connection

from apufleet import specs
from apufleet.errors import InvalidInput
from apufleet.v1.job_pb2 import JobSpec
from apufleet_collector.db import documents
from apufleet_collector.db.schema import AnyRow
from apufleet_collector.hosts import inventory

# Twice the most that case patterns can take. A spec is stored once for each host.
MAX_SPEC_BYTES = 128 * 1024
_HOSTS_SHOWN = 5


def check_size(spec: JobSpec) -> None:
    if spec.ByteSize() > MAX_SPEC_BYTES:
        raise InvalidInput(f"a job's spec can take at most {MAX_SPEC_BYTES // 1024} KiB")


def fit(
    db: Connection, spec: JobSpec, targets: Sequence[AnyRow]
) -> tuple[dict[int, dict[str, Any]], dict[int, str]]:
    """By host id: the columns of a job for those that can run it, and why the others cannot."""
    catalogue = functools.cache(functools.partial(inventory.catalogue, db))
    runtimes = inventory.runtimes_of(db, [host.id for host in targets])
    fitted, refused = {}, {}
    for host in targets:
        try:
            resolved = specs.resolve(spec, catalogue(host.catalogue_id), runtimes[host.id])
            limit = specs.time_limit(resolved, catalogue(host.catalogue_id))
        except InvalidInput as error:
            refused[host.id] = str(error)
            continue
        # Seconds and nanoseconds of opposite signs have no JSON form.
        resolved.timeout.FromNanoseconds(resolved.timeout.ToNanoseconds())
        fitted[host.id] = {
            "spec": documents.dump(resolved),
            "limit_seconds": limit,
            "gpu_runtime": resolved.runtime if set(resolved.devices) - {"cpu"} else None,
        }
    return fitted, refused


def summarise(refused: Mapping[int, str], targets: Sequence[AnyRow]) -> list[str]:
    """One line for each cause, naming its hosts unless it is all of them."""
    by_cause: dict[str, list[str]] = defaultdict(list)
    for host in targets:
        if host.id in refused:
            by_cause[refused[host.id]].append(host.name)
    lines = []
    for cause, names in by_cause.items():
        more = f" and {len(names) - _HOSTS_SHOWN} more" if len(names) > _HOSTS_SHOWN else ""
        where = f"on {', '.join(names[:_HOSTS_SHOWN])}{more}: "
        lines.append(cause if len(names) == len(targets) else where + cause)
    return lines
