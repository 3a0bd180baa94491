"""The hosts' runtimes, grouped by the stack that they have now."""

from collections.abc import Mapping, Sequence

from sqlalchemy import Connection, select

from apufleet.errors import InvalidInput, NotFound, unknown
from apufleet.v1.comparison_pb2 import ListStacksRequest, ListStacksResponse, Stack
from apufleet.v1.fleet_pb2 import HostSelector
from apufleet.v1.host_pb2 import Fingerprint
from apufleet_collector.db.schema import AnyRow, hosts, runtimes
from apufleet_collector.hosts import inventory

MAX_COMPONENTS = 100


def group(db: Connection, request: ListStacksRequest) -> ListStacksResponse:
    """Group runtimes by stack. Those whose stack has not been read form one with no components."""
    if len(request.components) > MAX_COMPONENTS:
        raise InvalidInput(f"stacks can be grouped by at most {MAX_COMPONENTS} components")
    found = inventory.stacks_in_use(db)
    if request.components and found:
        found = _narrowed(found, request.components)
    groups: dict[bytes, Stack] = {}
    for row in _runtimes(db, request):
        stack = found.get(row.fingerprint_id, Fingerprint())
        key = stack.SerializeToString(deterministic=True)
        if key not in groups:
            groups[key] = Stack(fingerprint=stack)
        groups[key].members.add(host=row.host, runtime=row.name)
    return ListStacksResponse(stacks=sorted(groups.values(), key=lambda each: -len(each.members)))


def _runtimes(db: Connection, request: ListStacksRequest) -> Sequence[AnyRow]:
    query = select(hosts.c.name.label("host"), runtimes.c.name, runtimes.c.fingerprint_id)
    rows = db.execute(query.join_from(runtimes, hosts)).all()
    if request.runtime:
        names = {row.name for row in rows}
        if request.runtime not in names:
            raise NotFound(unknown("runtime", request.runtime, names))
        rows = [row for row in rows if row.name == request.runtime]
    if request.labels:
        chosen = {row.name for row in inventory.selected(db, HostSelector(labels=request.labels))}
        rows = [row for row in rows if row.host in chosen]
    return sorted(rows, key=lambda row: (row.host, row.name))


def _narrowed(stacks: Mapping[int, Fingerprint], asked: Sequence[str]) -> dict[int, Fingerprint]:
    """Keep only the components asked for. A name such as "firmware" stands for "firmware.*"."""
    known = {name for stack in stacks.values() for name in stack.components}
    wanted: set[str] = set()
    for name in asked:
        meant = {name} & known or {each for each in known if each.startswith(f"{name}.")}
        if not meant:
            raise InvalidInput(unknown("component", name, known))
        wanted |= meant
    return {
        key: Fingerprint(components={n: v for n, v in stack.components.items() if n in wanted})
        for key, stack in stacks.items()
    }
