"""Which of two machines that connect under one name keeps it. Pure functions.

A clone has its original's agent id and credential, so only `Hello.instance` tells the two apart.
An agent of the first release sends none, nor does it differ on a copy of a running virtual
machine. Those show themselves by taking the name from each other again and again.
"""

from datetime import datetime, timedelta
from typing import Any, NamedTuple, Self

import msgspec

from apufleet.errors import Conflict
from apufleet.v1.health_pb2 import HEALTH_HEALTHY, HealthReason

# An agent tries again within 30 s, so a machine that has been quiet for this long has gone.
_FORGOTTEN = timedelta(minutes=2)
# The machine that has the name gets this long to come back, as after the collector's restart.
_KEPT_FOR = timedelta(seconds=40)
# Within _FORGOTTEN. After an even number, the first machine has the name again.
_MOST_TAKEOVERS = 2


class Machine(NamedTuple):
    agent_id: str
    instance: str
    address: str


class Rival(msgspec.Struct):
    """A machine that is being refused."""

    machine: Machine
    first_refused: datetime
    last_refused: datetime
    # Whether the machine that has the name has been heard from since the first refusal. Until
    # then, this may be that very machine after a crash, whose old connection has yet to time out.
    proven: bool = False
    # Since when the machine that has the name has been offline.
    alone_since: datetime | None = None


class Rivalry(msgspec.Struct, omit_defaults=True):
    """The column `hosts.rivalry`."""

    rival: Rival | None = None
    # When connections that may have been a clone's replaced a live one.
    takeovers: list[datetime] = []

    @classmethod
    def load(cls, stored: Any, now: datetime) -> Self:
        """Read the column, without what is too old to count."""
        found = msgspec.convert(stored or {}, cls)
        lasting = found.rival and abs(now - found.rival.last_refused) < _FORGOTTEN
        recent = [each for each in found.takeovers if abs(now - each) < _FORGOTTEN]
        return cls(found.rival if lasting else None, recent)

    def dump(self) -> Any:
        return msgspec.to_builtins(self) or None


class NameTaken(Conflict):
    def __init__(self, name: str, holder: Machine, newcomer: Machine, rivalry: Rivalry) -> None:
        advice = "give this one a --name of its own"
        if holder.agent_id == newcomer.agent_id:
            advice = f"if this machine is a clone of that one, {advice}, and a join token"
        super().__init__(f"another agent, at {holder.address}, is connected as {name}; {advice}")
        # To be stored, though the transaction that found it is undone.
        self.rivalry = rivalry


def admit(
    name: str,
    holder: Machine,
    heard_at: datetime | None,
    newcomer: Machine,
    before: Rivalry,
    now: datetime,
) -> Rivalry:
    """Return what to store if the newcomer may have the name, or raise NameTaken.

    `heard_at` is when the holder was last heard from, and None if it is offline.
    """
    online = heard_at is not None
    rival = before.rival
    # Their addresses aside, which may change.
    is_other = holder[:2] != newcomer[:2]
    may_be_clone = not newcomer.instance or holder.address != newcomer.address
    alone_since = None
    if online:
        has_clone = rival is not None and rival.machine.agent_id == holder.agent_id
        contested = has_clone or len(before.takeovers) >= _MOST_TAKEOVERS
        refused = is_other or (may_be_clone and contested)
    elif is_other and rival and rival.machine[:2] == newcomer[:2] and rival.proven:
        alone_since = rival.alone_since or now
        refused = abs(now - alone_since) < _KEPT_FOR
    else:
        refused = False
    if refused:
        first = rival.first_refused if rival else now
        proven = bool(rival and rival.proven) or (heard_at is not None and heard_at > first)
        refusal = Rival(newcomer, first, now, proven, alone_since)
        raise NameTaken(name, holder, newcomer, Rivalry(refusal, before.takeovers))
    if is_other:
        return Rivalry()
    return Rivalry(rival, before.takeovers + [now] * (online and may_be_clone))


def warnings(address: str, stored: Any, now: datetime) -> list[HealthReason]:
    """Tell the operator of a second machine. `address` is that of the one that has the name."""
    rival = Rivalry.load(stored, now).rival
    if not (rival and rival.proven):
        return []
    other = rival.machine.address
    reason = HealthReason(
        health=HEALTH_HEALTHY,
        kind="shared_name",
        cause="a second machine has this name, and is not being tested",
        detail=f"the one at {address} is kept; give the one at {other} a --name of its own",
    )
    return [reason]
