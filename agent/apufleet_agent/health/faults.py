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
from apufleet_agent.telemetry.incidents import Incident
from apufleet_agent.telemetry.kernel_log import KernelEvents

_KINDS = (*FINAL_FAULTS, "reset", "ring_timeout", "mes", "smu")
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
    """Add the log's faults: one for each GPU and kind, with its first line and its latest."""
    if before.boot_id != events.boot_id:
        before = Faults(events.boot_id)
    found: dict[tuple[str, str], Incident] = {}
    for each in sorted([*before.unrecovered, *events.recent], key=lambda each: each.sequence):
        if each.kind not in _KINDS or each.last_sequence <= before.worked_after:
            continue
        if not _has_recovered(each, events):
            first = found.setdefault((each.pci, each.kind), each)
            if each.last_sequence > first.last_sequence:
                found[each.pci, each.kind] = dataclasses.replace(
                    first, last_sequence=each.last_sequence, last_seconds=each.last_seconds
                )
    return Faults(before.boot_id, tuple(found.values()), before.worked_after)


def after_attempt(faults: Faults, offer: Offer, report: AttemptReport) -> Faults:
    """Clear the faults after a clean run on each GPU, since not every recovery is logged."""
    on_gpu = [case for case in report.cases if case.device.startswith("gpu")]
    verdicts = {case.verdict for case in on_gpu}
    clean = (
        report.attempt.outcome == job_pb2.ATTEMPT_OUTCOME_COMPLETED
        and "gpu" in offer.spec.devices
        and any(case.verdict == VERDICT_PASS and is_on_device(case) for case in on_gpu)
        and not (verdicts & {VERDICT_FAIL, VERDICT_ERROR} or report.attempt.kernel_events)
    )
    if not clean or not faults.unrecovered:
        return faults
    last = max(each.last_sequence for each in faults.unrecovered)
    return msgspec.structs.replace(faults, unrecovered=(), worked_after=last)


def reason(host: str, fault: Incident, log_now: float, now: float) -> HealthReason:
    """Weigh a fault: it fails the host, or only warns while the driver may still be at work."""
    age = log_now - fault.seconds_since_boot
    found = health_reasons.fault(host, fault.kind, fault.pci, fault.message)
    found.time.FromSeconds(max(round(now - age), 0))
    if fault.kind == "smu":
        lasted = fault.last_seconds - fault.seconds_since_boot
        lasting = lasted >= _RECOVERY and log_now - fault.last_seconds <= _SMU_QUIET
    else:
        lasting = fault.kind in FINAL_FAULTS or age > _RECOVERY
    if not lasting:
        found.health, found.kind = HEALTH_HEALTHY, "recovering"
        found.cause = "the GPU has had a fault, from which it may yet recover"
    return found


def _has_recovered(incident: Incident, events: KernelEvents) -> bool:
    return any(
        kind == incident.kind
        and sequence > incident.last_sequence
        and (pci == incident.pci or "" in (pci, incident.pci))
        for (pci, kind), sequence in events.recoveries.items()
    )
