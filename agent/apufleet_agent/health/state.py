"""The status of the agent and its checks, in the state directory for `status` and `health`."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from apufleet import specs
from apufleet.case_ids import is_stage
from apufleet.errors import InvalidInput
from apufleet.stacks import build_of
from apufleet.state_dirs import write_atomically
from apufleet.v1 import job_pb2
from apufleet.v1.agent_pb2 import AttemptReport, FailingChecks, Offer
from apufleet.v1.result_pb2 import VERDICT_ERROR, VERDICT_FAIL, VERDICT_WARN, CaseResult
from apufleet.verdicts import WORST_FIRST, verdict_name
from apufleet_agent.config.installation import BARE, Installation
from apufleet_agent.health.faults import Faults

log = logging.getLogger(__name__)

FILE = "standing.json"
# A running agent writes the file at least this often.
BEAT_SECONDS = 15
_VERDICTS = tuple(map(verdict_name, WORST_FIRST))
_RAN_TO_ITS_END = (
    job_pb2.ATTEMPT_OUTCOME_COMPLETED,
    job_pb2.ATTEMPT_OUTCOME_CRASHED,
    job_pb2.ATTEMPT_OUTCOME_TIMED_OUT,
)


class CheckStatus(msgspec.Struct, frozen=True):
    check: str
    runtime: str
    # "gpu" or "cpu".
    device: str
    verdict: str
    # Seconds since 1970, by this host's clock.
    time: float
    job_id: str
    # The verdicts of cases that failed or warned when they last ran, by "DEVICE ID".
    troubles: dict[str, str] = {}
    # The software that it ran on.
    build: str = ""
    # The cases that were left out for a quarantine, likewise by "DEVICE ID".
    quarantined: tuple[str, ...] = ()
    # The ids of failing cases that, as the collector says, fail on most hosts of that build.
    excused: tuple[str, ...] = ()
    # Whether the collector has said, since this job, which of its failures are shared.
    answered: bool = False

    @property
    def failing(self) -> set[str]:
        return {key.partition(" ")[2] for key, found in self.troubles.items() if found == "fail"}

    @property
    def is_shared(self) -> bool:
        return bool(self.failing) and self.failing <= set(self.excused)


class RuntimeStatus(msgspec.Struct, frozen=True):
    device: str
    # Empty until its fingerprint has been read.
    build: str = ""
    problem: str = ""


class SavedState(msgspec.Struct, frozen=True):
    checks: tuple[CheckStatus, ...] = ()
    runtimes: dict[str, RuntimeStatus] = {}
    faults: Faults = Faults()
    # The rest holds only while this process is running, but a stuck worker outlasts it.
    pid: int = 0
    # One recent moment, on the monotonic clock and on the kernel log's.
    beat: float = 0
    log_time: float = 0
    state: str = ""
    state_reason: str = ""
    collector: str = ""
    connected: bool = False
    running_job: str = ""
    attention: str = ""
    spooled_reports: int = 0
    spooled_bytes: int = 0
    attempts: dict[str, int] = {}


def load(state_dir: Path) -> SavedState | None:
    try:
        return msgspec.json.decode((state_dir / FILE).read_bytes(), type=SavedState)
    except (OSError, ValueError):
        return None


def save(state_dir: Path, saved: SavedState) -> None:
    path = state_dir / FILE
    try:
        # Readable so that `status` works for every user, and written too often to sync.
        write_atomically(path, msgspec.json.encode(saved), mode=0o644, sync=False)
    except OSError as error:
        log.warning("cannot write %s: %s", path, error.strerror)


def after_attempt(
    checks: Sequence[CheckStatus],
    offer: Offer,
    report: AttemptReport,
    now: float,
    installation: Installation = BARE,
) -> tuple[CheckStatus, ...]:
    """Update the checks from a report. A whole run replaces all; a partial one hides no failure."""
    spec = offer.spec
    # An experiment with variables says nothing of the runtime as it is configured.
    if spec.env or spec.variants:
        return tuple(checks)
    try:
        steps = specs.steps(spec, installation.catalogue()) if spec.checks else []
    except InvalidInput:
        steps = []
    same_stack = report.attempt.fingerprint.digest == offer.fingerprint_digest
    earlier = list(offer.finished) if same_stack else []
    # Such as a missing interpreter, which belongs to no check and stops them all.
    general = [case for case in report.cases if not case.device and case.verdict == VERDICT_ERROR]
    statuses = {(check.check, check.runtime, check.device): check for check in checks}
    build, digest = (
        build_of(report.attempt.fingerprint.components),
        report.attempt.fingerprint.digest,
    )
    quarantined = {each.case_id for each in offer.quarantined if each.fingerprint_digest == digest}
    for check, device, brief in {(s.check, s.device.partition(":")[0], s.brief) for s in steps}:
        if not (cases := _of(report.cases, check, device) or general):
            continue
        cases = _of(earlier, check, device) + cases
        whole = (
            report.attempt.outcome in _RAN_TO_ITS_END
            and device in spec.devices
            and not (brief or spec.cases or spec.params or any(c.ended_check for c in cases))
        )
        last = statuses.get((check, spec.runtime, device))
        before = None if whole else last
        troubles = before.troubles if before else {}
        verdicts = {key: verdict for key, verdict in troubles.items() if not is_stage(key)}
        verdicts |= {f"{case.device} {case.id}": verdict_name(case.verdict) for case in cases}
        ran = {f"{case.device} {case.id}": case for case in cases}
        left_out = {k for k, c in ran.items() if c.id in quarantined and c.verdict == VERDICT_WARN}
        # Not running a case mends nothing.
        verdicts |= {key: "fail" for key in left_out if last and last.troubles.get(key) == "fail"}
        left_out |= set(before.quarantined if before else ()) - ran.keys()
        tested = {found for key, found in verdicts.items() if key not in left_out} - {"skip"}
        present = {*verdicts.values(), *(["error"] if left_out and not tested else [])}
        # A failure stays shared while that case goes on failing on that build.
        failing = {key.partition(" ")[2] for key, found in verdicts.items() if found == "fail"}
        shared = failing & set(last.excused) if last and build in ("", last.build) else set()
        statuses[check, spec.runtime, device] = CheckStatus(
            check=check,
            runtime=spec.runtime,
            device=device,
            verdict=next(verdict for verdict in _VERDICTS if verdict in present),
            time=now,
            job_id=offer.key.job_id,
            troubles={key: found for key, found in verdicts.items() if found in ("fail", "warn")},
            build=build or (last.build if last else ""),
            quarantined=tuple(sorted(left_out)),
            excused=tuple(sorted(shared)),
        )
    return tuple(statuses[key] for key in sorted(statuses))


def after_crash(
    checks: Sequence[CheckStatus], report: AttemptReport, told: FailingChecks, now: float
) -> tuple[CheckStatus, ...]:
    """Record the failures of an attempt that took the host down.

    Its journal does not name the runtime, so that is taken from the collector's message.
    """
    statuses = {(check.check, check.runtime, check.device): check for check in checks}
    for each in told.checks:
        place = (each.check, each.runtime, each.device)
        cases = _of(report.cases, each.check, each.device)
        failed = {f"{c.device} {c.id}": "fail" for c in cases if c.verdict == VERDICT_FAIL}
        if failed and each.job_id == report.key.job_id:
            troubles = (statuses[place].troubles if place in statuses else {}) | failed
            statuses[place] = CheckStatus(*place, "fail", now, each.job_id, troubles, each.build)
    return tuple(statuses[key] for key in sorted(statuses))


def apply_shared_failures(
    checks: Sequence[CheckStatus], told: FailingChecks, runtimes: Mapping[str, RuntimeStatus]
) -> tuple[CheckStatus, ...]:
    """Mark the failures that the collector calls shared, if it means the same job or build."""
    said = {(each.check, each.runtime, each.device): each for each in told.checks}

    def heard(check: CheckStatus) -> CheckStatus:
        about = said.get((check.check, check.runtime, check.device))
        same_job = about is not None and about.job_id == check.job_id
        applies = about is not None and (same_job or about.build == check.build)
        shared = check.failing & set(about.shared_cases) if about and applies else set()
        # As a bad build is rolled back, the last host to be tested again seems to fail alone.
        if (runtime := runtimes.get(check.runtime)) and runtime.build != check.build:
            shared = shared or set(check.excused)
        return msgspec.structs.replace(
            check, excused=tuple(sorted(shared)), answered=check.answered or same_job
        )

    return tuple(map(heard, checks))


def _of(cases: Sequence[CaseResult], check: str, device: str) -> list[CaseResult]:
    return [case for case in cases if case.check == check and case.device.startswith(device)]
