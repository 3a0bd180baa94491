"""One trouble of one host, and when its beginning or end is due to be told. Pure functions."""

from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import NamedTuple

# The kinds, the gravest first. BROKEN is a failure that does not make its host failing, as in an
# experiment.
KINDS = (
    FAULT := "fault",
    STUCK := "stuck_worker",
    FAILING := "failing",
    BROKEN := "broken",
    RESET := "reset",
    WORKAROUND := "workaround",
    OFFLINE := "offline",
    SHARED_NAME := "shared_name",
    SLOWER := "slower",
    BACKEND_GONE := "backend_gone",
    UNTESTED := "untested",
    STALE := "stale",
    FASTER := "faster",
)
# These are troubles only if they last.
ABSENCES = (OFFLINE, UNTESTED, STALE)
# A trouble that is back within this time is flapping. It spans two nights' runs.
MEMORY = timedelta(hours=36)
# Seconds for which the end of such a trouble must last to be told.
_LEAST_DAMPING, _MOST_DAMPING = 600, 48 * 3600


@dataclass(frozen=True)
class Trouble:
    """A row of `troubles`."""

    host_id: int
    # What tells it from the host's other troubles, from one time to the next.
    subject: str
    kind: str
    runtime: str
    check_name: str
    # A digest that is equal for troubles which belong in one message.
    cause: str
    # Whether that is known to be one cause. Otherwise the troubles only look alike.
    certain: bool
    # The host's own text.
    detail: str
    # The heaviest of a cause's troubles speaks for them.
    weight: float
    # Its newest finding.
    finding_id: int | None
    began_at: datetime
    ended_at: datetime | None = None
    # Whether people have been left believing that it lasts.
    announced: bool = False
    # When its beginning or its end is to be told. None if nothing is owed.
    due_at: datetime | None = None
    told_at: datetime | None = None
    # Seconds for which its end must last to be told. Above 0 once it has come back.
    damping: float = 0


class Sighting(NamedTuple):
    """A trouble as the database shows it now."""

    trouble: Trouble
    # How long it must wait to be told.
    wait: timedelta
    # Whether it follows a change of stack.
    after_change: bool = False
    # Whether someone has shown that they know of it.
    acknowledged: bool = False


def seen(known: Trouble | None, sighting: Sighting, now: datetime) -> Trouble:
    """Return what to store of a trouble that is there."""
    found = sighting.trouble
    new = replace(found, due_at=now + sighting.wait)
    if known is None:
        stored = new
    elif known.ended_at is None:
        if _is_news(known, sighting):
            stored = new
        elif _is_newer(found, known):
            stored = replace(known, finding_id=found.finding_id)
        elif known.due_at and known.due_at > now + sighting.wait:
            stored = replace(new, told_at=known.told_at, damping=known.damping)
        else:
            stored = known
    elif sighting.after_change and found.cause != known.cause:
        stored = new
    else:
        respite = (now - known.ended_at).total_seconds()
        damping = min(max(known.damping, 2 * respite, _LEAST_DAMPING), _MOST_DAMPING)
        stored = replace(new, told_at=known.told_at, damping=damping)
        if known.announced:
            stored = replace(stored, cause=known.cause, announced=True, due_at=None)
    if sighting.acknowledged and stored.due_at:
        return replace(stored, announced=True, due_at=None)
    return stored


def _is_newer(found: Trouble, known: Trouble) -> bool:
    return (found.finding_id or 0) > (known.finding_id or 0)


def _is_news(known: Trouble, sighting: Sighting) -> bool:
    """Whether a trouble that lasts has become another one."""
    found = sighting.trouble
    if known.kind in ABSENCES:
        # One that has grown lighter before it was told has the longer wait of what it is now.
        return found.weight > known.weight or (found.weight < known.weight and not known.announced)
    differs = _is_newer(found, known) and found.cause != known.cause
    return differs and (sighting.after_change or not known.damping)


def unseen(known: Trouble, wait: timedelta | None, now: datetime) -> Trouble | None:
    """Return what to store of a trouble that is not there. With no `wait`, its end is not told."""
    if known.ended_at:
        quiet_since = max(known.ended_at, known.told_at or known.ended_at)
        return known if known.due_at or now - quiet_since < MEMORY else None
    if wait is None or (known.kind in ABSENCES and not known.announced):
        return None
    return replace(known, ended_at=now, due_at=now + max(wait, timedelta(seconds=known.damping)))


def told(trouble: Trouble, now: datetime) -> Trouble:
    return replace(trouble, announced=not trouble.ended_at, due_at=None, told_at=now)
