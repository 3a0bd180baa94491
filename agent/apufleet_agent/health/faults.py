"""Incidents of the kernel log from which the GPU has not been seen to recover."""

import dataclasses

import msgspec

from apufleet.case_fields import is_on_device
from apufleet.policy import health_reasons
from apufleet.policy.health_reasons import FINAL_FAULTS
from apufleet.v1 import job_pb2
from apufleet.v1.agent_pb2 import AttemptReport, Offer
from apufleet.v1.health_pb2 import HEALTH_HEALTHY, HealthReason
from apufleet.v1.result_pb2 import VERDICT_ERROR, VERDICT_FAIL, VERDICT_PASS
from apufleet_agent.telemetry.incident_kinds import NEED_RECOVERY
from apufleet_agent.telemetry.incidents import Incident
from apufleet_agent.telemetry.kernel_log import KernelEvents

# In seconds. A reset that works takes a few.
_RECOVERY = 30
# One lost message to the SMU logs no recovery; a hung SMU goes on complaining.
_SMU_QUIET = 120


class Faults(msgspec.Struct, frozen=True):
    """A boot's faults, kept on disk since a storm soon pushes its cause out of the kernel's log."""

    boot_id: str = ""
    unrecovered: tuple[Incident, ...] = ()
    # A job has passed on the GPU since the log's record with this number.
    worked_after: int = -1
    # Why the log could not be read at the last try.
    blind: str = ""


def after_log(before: Faults, events: KernelEvents) -> Faults:
    """Add the log's faults, and keep the gravest for each GPU and kind."""
    if before.boot_id != events.boot_id:
        before = Faults(events.boot_id)
    found: dict[tuple[str, str], Incident] = {}
    for each in sorted([*before.unrecovered, *events.recent], key=lambda each: each.sequence):
        if each.kind not in NEED_RECOVERY or each.last_sequence <= before.worked_after:
            continue
        if not _has_recovered(each, events):
            place = (each.pci, each.kind)
            found[place] = _graver(found[place], each) if place in found else each
    return Faults(before.boot_id, tuple(found.values()), before.worked_after)


def after_attempt(faults: Faults, offer: Offer, report: AttemptReport) -> Faults:
    """Clear the faults after a clean run on each GPU, since not every recovery is logged."""
    on_gpu = [case for case in report.cases if case.device.startswith("gpu")]
    clean = (
        report.attempt.outcome == job_pb2.ATTEMPT_OUTCOME_COMPLETED
        and "gpu" in offer.spec.devices
        and any(case.verdict == VERDICT_PASS and is_on_device(case) for case in on_gpu)
        and not any(case.verdict in (VERDICT_FAIL, VERDICT_ERROR) for case in on_gpu)
        and not any(event.kind in NEED_RECOVERY for event in report.attempt.kernel_events)
    )
    if not clean or not faults.unrecovered:
        return faults
    last = max(each.last_sequence for each in faults.unrecovered)
    return msgspec.structs.replace(faults, unrecovered=(), worked_after=last)


def is_lasting(fault: Incident, log_now: float) -> bool:
    """Whether an unrecovered fault fails the host. Otherwise it may yet pass, or have passed."""
    if not _is_serious(fault):
        return False
    if fault.kind == "smu":
        return log_now - fault.last_seconds <= _SMU_QUIET
    return fault.kind in FINAL_FAULTS or log_now - fault.seconds_since_boot > _RECOVERY


def reason(host: str, fault: Incident, log_now: float, now: float) -> HealthReason:
    found = health_reasons.fault(host, fault.kind, fault.pci, fault.message)
    found.time.FromSeconds(max(round(now - log_now + fault.seconds_since_boot), 0))
    if not is_lasting(fault, log_now):
        found.health, found.kind = HEALTH_HEALTHY, "recovering"
        found.cause = "the GPU has had a fault, and has not been tested since"
    return found


def outcome(incident: Incident, faults: Faults, events: KernelEvents | None, log_now: float) -> str:
    """Say in a few words what became of an incident, or nothing if it needs no recovery."""
    if incident.kind not in NEED_RECOVERY:
        return ""
    if events and _has_recovered(incident, events):
        return "the GPU recovered"
    if incident.last_sequence <= faults.worked_after:
        return "a job has passed on the GPU since"
    if is_lasting(incident, log_now):
        return "the GPU has not recovered"
    alike = (each for each in (events.recent if events else ()) if each.kind == incident.kind)
    if any(each.sequence > incident.sequence for each in alike):
        return "it came again"
    quiet = log_now - incident.last_seconds > _RECOVERY
    return "it has been quiet since" if quiet else "it may yet recover"


def _is_serious(fault: Incident) -> bool:
    if fault.kind == "smu":
        return fault.last_seconds - fault.seconds_since_boot >= _RECOVERY
    return not fault.is_passing


def _graver(earlier: Incident, later: Incident) -> Incident:
    """Choose between two faults of a kind, or between two readings of one."""
    if earlier.sequence == later.sequence:
        kept = max(later, earlier, key=lambda each: each.last_seconds)
    elif _is_serious(earlier) and not (later.kind == "smu" and _is_serious(later)):
        kept = earlier
    else:
        kept = later
    return dataclasses.replace(kept, last_sequence=max(earlier.last_sequence, later.last_sequence))


def _has_recovered(incident: Incident, events: KernelEvents) -> bool:
    return any(
        kind == incident.kind
        # A line can tell of both a timeout and its recovery.
        and sequence >= incident.last_sequence
        and (pci == incident.pci or "" in (pci, incident.pci))
        for (pci, kind), sequence in events.recoveries.items()
    )
