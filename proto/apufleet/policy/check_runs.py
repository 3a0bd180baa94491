"""An attempt's report, split into what it shows of each check. Pure functions."""

import functools
import hashlib
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from apufleet import case_ids, known_issues, parameters, specs
from apufleet.errors import InvalidInput
from apufleet.policy.job_state import RAN_TO_ITS_END
from apufleet.specs import Step
from apufleet.stacks import build_of
from apufleet.v1 import job_pb2
from apufleet.v1.agent_pb2 import AttemptReport
from apufleet.v1.check_pb2 import Catalogue
from apufleet.v1.job_pb2 import Attempt, Harm, JobSpec
from apufleet.v1.result_pb2 import VERDICT_ERROR, VERDICT_FAIL, CaseResult
from apufleet.v1.standing_pb2 import Run

# The values of Completion.selection that are no digest.
WHOLE, BRIEF = "", "brief"
_BASIC_SUITES = ("quick", "correctness")
_RAN_TO_ITS_END = [
    job_pb2.AttemptOutcome.Value(f"ATTEMPT_OUTCOME_{x.upper()}") for x in RAN_TO_ITS_END
]


class Place(NamedTuple):
    """What has a standing of its own on a host."""

    runtime: str
    check: str
    # "gpu" or "cpu".
    device: str
    variant: str


class Task(NamedTuple):
    """One step of a job, in the terms in which standings and schedules are compared."""

    place: Place
    step: Step
    selection: str
    # The check's parameters that the job changes.
    params: Mapping[str, str]


@dataclass
class CheckRun:
    """What one attempt shows of one check on one device."""

    place: Place
    run: Run
    spec: JobSpec
    # None for results that belong to none of the job's steps.
    task: Task | None
    cases: list[CaseResult] = field(default_factory=list)
    # From the job's earlier attempts on this stack.
    earlier: list[CaseResult] = field(default_factory=list)
    # Whether this attempt took the check to its end.
    complete: bool = False
    # The device and id of the case that harmed the GPU or the host.
    harmed: tuple[str, str] | None = None
    # The id of its quarantine, which only a collector knows.
    quarantine: str = ""
    # The bytes that a case could take, or 0 if that is unknown.
    memory_budget: int = 0


def basic_checks(catalogue: Catalogue) -> list[str]:
    """List the checks whose brief cases are basic: those that `quick` and `correctness` share."""
    suites = [suite.checks for suite in catalogue.suites if suite.name in _BASIC_SUITES]
    return [name for name in (suites[0] if suites else ()) if all(name in each for each in suites)]


def tasks(spec: JobSpec, catalogue: Catalogue) -> Sequence[Task]:
    """List the steps of a resolved spec, or none if the host can no longer run it."""
    unseeded = JobSpec()
    unseeded.CopyFrom(spec)
    unseeded.ClearField("seed")
    return _tasks(unseeded.SerializeToString(deterministic=True), catalogue.SerializeToString())


# A fleet's hosts mostly report the same job.
@functools.lru_cache(maxsize=16)
def _tasks(spec_bytes: bytes, catalogue_bytes: bytes) -> Sequence[Task]:
    spec, catalogue = JobSpec.FromString(spec_bytes), Catalogue.FromString(catalogue_bytes)
    try:
        steps = specs.steps(spec, catalogue)
    except InvalidInput:
        return []
    checks = {check.name: check for check in catalogue.checks}
    found = []
    for step in steps:
        params = parameters.changed(checks[step.check], spec.params, step.device)
        selection = BRIEF if step.brief else WHOLE
        if params or spec.cases:
            chosen = json.dumps([selection, sorted(params.items()), sorted(spec.cases)])
            selection = hashlib.sha256(chosen.encode()).hexdigest()[:12]
        place = Place(spec.runtime, step.check, kind_of(step.device), _joined(step.env))
        found.append(Task(place, step, selection, params))
    return found


def split(
    spec: JobSpec,
    catalogue: Catalogue,
    report: AttemptReport,
    earlier: Sequence[CaseResult],
    time: float,
    given_up: str = "",
) -> list[CheckRun]:
    """Split a report by check and device.

    `earlier` has the job's results on the same stack so far. `given_up` says why the job has
    ended unfinished, if too many of its attempts were lost.
    """
    if spec.HasField("follow_up"):
        return []
    attempt = report.attempt
    run = Run(
        job_id=report.key.job_id,
        time=time,
        build=build_of(attempt.fingerprint.components),
        fingerprint_digest=attempt.fingerprint.digest,
    )
    planned = {
        (task.step.check, task.step.device, task.step.variant): CheckRun(
            task.place, run, spec, task
        )
        for task in tasks(spec, catalogue)
    }
    runs = dict(planned)

    def own(check: str, device: str, variant: str) -> CheckRun:
        if found := runs.get((check, device, variant)) or runs.get(
            (check, kind_of(device), variant)
        ):
            return found
        place = Place(spec.runtime, check, kind_of(device), variant_of(spec, variant))
        return runs.setdefault((check, device, variant), CheckRun(place, run, spec, None))

    for key, cases in _grouped(earlier).items():
        own(*key).earlier += cases
    for key, cases in _grouped(report.cases).items():
        own(*key).cases += cases
    # Such as a missing interpreter, which belongs to no check and stops them all.
    general = next((case.message for case in report.cases if not case.device), None)
    steps = list(planned.values())
    unfinished = _mark_complete(steps, general is None and ran_to_its_end(attempt))
    if given_up or general is not None:
        # Where a worker was killed, the attempt's reason starts with the case.
        named = [each for each in unfinished if attempt.reason.startswith(f"{each.place.check}/")]
        for each in named or unfinished:
            each.cases.append(_not_started(each, given_up or general or ""))
    if attempt.harm.case_id:
        _blame(list(runs.values()), attempt.harm)
    for step in report.empty_steps:
        if empty := planned.get((step.check, step.device, step.variant)):
            empty.complete = not (empty.earlier or empty.cases)
    budgets = {each.variant: each.memory_budget for each in attempt.environments}
    for (_, _, variant), each in runs.items():
        each.memory_budget = budgets.get(variant, 0)
    return [each for each in runs.values() if each.cases or each.complete]


def kind_of(device: str) -> str:
    """Return "gpu" or "cpu"."""
    return device.partition(":")[0]


def covers(chosen: str, device: str) -> bool:
    """Whether a job's choice of device includes this one, as "gpu" includes "gpu:1"."""
    return chosen == device or chosen == kind_of(device)


def variant_of(spec: JobSpec, name: str) -> str:
    """Return all the variables that a job set, by --env or --variant, for results of this name."""
    if not spec.env and not name:
        return ""
    for variant in spec.variants:
        if name == specs.variant_name(variant.env):
            return _joined({**spec.env, **variant.env})
    pairs = (pair.partition("=")[::2] for pair in name.split(",") if "=" in pair)
    return _joined({**spec.env, **dict(pairs)})


def _joined(env: Mapping[str, str]) -> str:
    return specs.variant_name(env) if env else ""


def _grouped(cases: Sequence[CaseResult]) -> dict[tuple[str, str, str], list[CaseResult]]:
    found = defaultdict(list)
    for case in cases:
        found[case.check, case.device, case.variant].append(case)
    return {key: group for key, group in found.items() if key[1]}


def ran_to_its_end(attempt: Attempt) -> bool:
    """Whether an attempt came to each of its steps."""
    cut_short = attempt.outcome == job_pb2.ATTEMPT_OUTCOME_COMPLETED and attempt.reason
    return attempt.outcome in _RAN_TO_ITS_END and not (cut_short or attempt.HasField("harm"))


def _mark_complete(steps: Sequence[CheckRun], to_the_end: bool) -> list[CheckRun]:
    """Mark the steps that this attempt completed, and return those that the job has yet to end."""
    unfinished: list[CheckRun] = []
    # Steps run in order, so results of a later one show that this one is behind.
    passed, passed_before = to_the_end, False
    for each in reversed(steps):
        ended = any(case.ended_check for case in (*each.earlier, *each.cases))
        each.complete = passed and bool(each.earlier or each.cases) and not (passed_before or ended)
        if not (passed or ended):
            unfinished.insert(0, each)
        passed_before |= _has_begun(each.earlier)
        passed |= passed_before or _has_begun(each.cases)
    return unfinished


def _blame(runs: Sequence[CheckRun], harm: Harm) -> None:
    """Make harm a failure of the case to blame, so that only a pass of that case ends it."""
    check = harm.case_id.partition("/")[0]
    own = [each for each in runs if each.place.check == check]
    # Harm that shows just after a case is reported under an id of its own.
    ids = (harm.case_id, f"{check}/aftermath")
    found = [(each, case) for each in own for case in each.cases if case.id in ids]
    if not (found or own):
        return
    run, told = found[-1] if found else (own[0], CaseResult(device=own[0].place.device))
    failed = CaseResult()
    failed.CopyFrom(told)
    failed.check, failed.id = check, harm.case_id
    if not (told.verdict == VERDICT_FAIL or known_issues.is_known(told)):
        failed.verdict, failed.message = VERDICT_FAIL, harm.reason
    run.cases = [*(case for case in run.cases if case is not told), failed]
    run.harmed, run.complete = (failed.device, failed.id), False


def _has_begun(cases: Sequence[CaseResult]) -> bool:
    # The doctor reports even where no worker can start.
    return any(not case.id.startswith(case_ids.DOCTOR) for case in cases)


def _not_started(run: CheckRun, message: str) -> CaseResult:
    assert run.task
    check, device = run.place.check, run.task.step.device
    return CaseResult(
        check=check, id=f"{check}/start", device=device, verdict=VERDICT_ERROR, message=message
    )
