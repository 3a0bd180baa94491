"""The kernel log's incidents, in words for `status` and the doctor."""

from collections import Counter
from collections.abc import Sequence

from apufleet.quantities import format_duration
from apufleet_agent.health import faults
from apufleet_agent.health.faults import Faults
from apufleet_agent.telemetry.incident_kinds import KINDS, OTHER
from apufleet_agent.telemetry.incidents import Incident
from apufleet_agent.telemetry.kernel_log import KernelEvents

REMEDY = "reboot, and then run `apufleet-agent doctor`"
_SHOWN = 3
# These come with another incident, which says more.
_COMPANIONS = ("coredump", "ring_reset", "vram_lost")
# These say little or nothing against the GPU.
_MINOR = (OTHER, "memory_limit", "killed_entity")


def counts(events: KernelEvents) -> str:
    """Count this boot's incidents, as in "page fault (3 times), GPU reset"."""
    by_kind = Counter[str]()
    for (_, kind), count in events.counts.items():
        by_kind[kind] += count
    kinds = [kind for kind, _ in by_kind.most_common() if kind not in _COMPANIONS] or by_kind
    return ", ".join(
        _words(kind) + (f" ({by_kind[kind]:,} times)" if by_kind[kind] > 1 else "")
        for kind in kinds
    )


def lasting(known: Faults, log_now: float) -> list[str]:
    """Describe the faults that fail the host."""
    found = [each for each in known.unrecovered if faults.is_lasting(each, log_now)]
    return [f"{_what(each, log_now)}: {each.message}" for each in found]


def latest(events: KernelEvents, known: Faults, log_now: float) -> list[str]:
    """Describe the last few incidents, the newest first. Minor ones give way to the others."""
    return _told(_telling(events) or events.recent, events, known, log_now)


def worth_a_warning(events: KernelEvents, known: Faults, log_now: float) -> list[str]:
    """Describe the last few incidents that are neither minor nor a lasting fault."""
    grave = {each.sequence for each in known.unrecovered if faults.is_lasting(each, log_now)}
    others = [each for each in _telling(events) if each.sequence not in grave]
    more = [f"and {len(others) - _SHOWN:,} earlier"] if len(others) > _SHOWN else []
    return _told(others, events, known, log_now) + more


def _telling(events: KernelEvents) -> list[Incident]:
    return [each for each in events.recent if each.kind not in (*_COMPANIONS, *_MINOR)]


def _told(
    incidents: Sequence[Incident], events: KernelEvents, known: Faults, log_now: float
) -> list[str]:
    lines = []
    shown = list(incidents[-_SHOWN:])
    # One hang brings several incidents, of which only the first names a process.
    blamed = [each for each in incidents if each.pid]
    if blamed and blamed[-1] not in shown:
        shown[0] = blamed[-1]
    for each in reversed(shown):
        outcome = faults.outcome(each, known, events, log_now)
        killed = each.pid and each.kind in ("out_of_memory", "memory_limit")
        ending = "it was killed" if killed else outcome
        lines.append(_what(each, log_now) + (f", and {ending}" if ending else f": {each.message}"))
    return lines


def _what(incident: Incident, log_now: float) -> str:
    culprit = f" in {incident.process} (pid {incident.pid})" if incident.pid else ""
    age = format_duration(max(round(log_now - incident.seconds_since_boot), 1))
    return f"{_words(incident.kind)}{culprit} {age} ago"


def _words(kind: str) -> str:
    return KINDS[kind].words if kind in KINDS else kind
