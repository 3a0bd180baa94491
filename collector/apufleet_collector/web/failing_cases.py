"""The cases behind a red cell or a reason for failing, and the reasons behind a job's failures."""

from collections.abc import Sequence

from apufleet.policy import health, standings
from apufleet.policy.health import Facts
from apufleet.v1.health_pb2 import HEALTH_FAILING, HealthReason
from apufleet.v1.job_pb2 import Job
from apufleet.v1.standing_pb2 import CASE_STATE_FAILED, Cases
from apufleet_collector.views.fleet import CheckVerdict


def of_reason(facts: Facts, reason: HealthReason) -> list[Cases]:
    """Return all the failures that a reason is about, newest first. It names only a few itself."""
    devices = {each.name: each.device for each in facts.runtimes}
    for standing in facts.standings:
        if reason in health.failures(facts.host, standing, devices.get(standing.runtime, "")):
            failed = standings.groups(standing, CASE_STATE_FAILED)[::-1]
            lead = next(each for each in failed if each.run.job_id == reason.job_id)
            return [each for each in failed if each.params == lead.params]
    return []


def of_cell(reasons: Sequence[HealthReason], cell: CheckVerdict) -> tuple[str, str]:
    """Return the job to which a cell leads and, if the cell is red, the case that failed there."""
    own = [
        each
        for each in reasons
        if cell.verdict == "fail" and each.health == HEALTH_FAILING and each.cases
        if each.runtime == cell.runtime and cell.check in each.checks
    ]
    # A check may fail on both devices, or under several variants.
    own.sort(key=lambda each: each.job_id != cell.job)
    return (own[0].job_id, own[0].cases[0]) if own else (cell.job, "")


def reasons_of(reasons: Sequence[HealthReason], job: Job, case_id: str) -> list[HealthReason]:
    """Return the reasons that rest on a job: all, or those of one case's check."""
    checks = {each.check for each in job.cases if case_id in ("", each.id)}
    own = (each for each in reasons if each.health == HEALTH_FAILING and each.job_id == job.id)
    return [each for each in own if checks.intersection(each.checks)]
