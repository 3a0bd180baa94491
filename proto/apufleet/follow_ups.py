"""Jobs that follow up one failing case: for a script that shows it, or for a workaround."""

from pathlib import Path

from apufleet import case_ids, specs
from apufleet.errors import InvalidInput
from apufleet.v1.job_pb2 import FollowUp, Job, JobSpec
from apufleet.v1.result_pb2 import VERDICT_FAIL, CaseResult

# What stands for the check in such a job's results. Its answer has the id "CHECK/answer".
# A failing case has the answer in a detail of the same name.
REPRO, WORKAROUND = "repro", "workarounds"
CHECKS = {FollowUp.KIND_REPRO: REPRO, FollowUp.KIND_WORKAROUNDS: WORKAROUND}
# The details that come with a script.
SCRIPT, FILES, HOLDS = "script", "files", "holds"
HAS_HARMED = "{} has harmed the GPU or the host, so it is run again only with --allow-reset"
# These are found by the agent, after the case or with none.
_NOT_RUN_ALONE = ("aftermath", "between-cases", "gtt-returned")


def can_follow(case: CaseResult) -> bool:
    """Whether a case has failed, and can be run again by itself."""
    is_own = (
        not case.id.startswith(case_ids.DOCTOR) and case.id.split("/")[-1] not in _NOT_RUN_ALONE
    )
    return case.verdict == VERDICT_FAIL and bool(case.device) and is_own


def spec_for(
    job: Job, case: CaseResult, kind: FollowUp.Kind.ValueType, *, allow_reset: bool = False
) -> JobSpec:
    """Return the spec that follows up a case of this job, with the inputs that it failed on.

    Raise InvalidInput if it must not be run again.
    """
    if not allow_reset and any(each.harm.case_id == case.id for each in job.attempts):
        raise InvalidInput(HAS_HARMED.format(case.id))
    specs.check_followable(job.spec)
    spec = JobSpec()
    spec.CopyFrom(job.spec)
    for variant in job.spec.variants:
        if specs.variant_name(variant.env) == case.variant:
            spec.env.update(variant.env)
    del spec.variants[:], spec.cases[:]
    spec.devices[:] = [case.device]
    if (kept := case.details.get("kept_seed", "")).isdecimal():
        spec.seed = int(kept) % 2**32
    spec.follow_up.CopyFrom(FollowUp(kind=kind, case_id=case.id, allow_reset=allow_reset))
    return spec


def answer_id(kind: FollowUp.Kind.ValueType) -> str:
    return f"{CHECKS[kind]}/answer"


def answer_of(job: Job) -> CaseResult | None:
    """Return what a follow-up has found, or None if it did not get that far."""
    wanted = answer_id(job.spec.follow_up.kind)
    return next((case for case in job.cases if case.id == wanted), None)


def note(case: CaseResult, job: Job) -> None:
    """Add a follow-up's answer to the details of the case that failed."""
    answer = answer_of(job) or CaseResult(message=f"it was not found out: {job.reason}")
    case.details[CHECKS[job.spec.follow_up.kind]] = answer.message
    case.details.update({k: answer.details[k] for k in (SCRIPT, HOLDS) if k in answer.details})


def script_name(script: str) -> str:
    return "repro.sh" if script.startswith("#!/bin/sh") else "repro.py"


def prepare(directory: Path) -> None:
    """Make the folder for a script before the work. Nothing that is there is overwritten."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        is_empty = not any(directory.iterdir())
    except OSError as error:
        raise InvalidInput(f"cannot use the folder {directory}: {error.strerror}") from None
    if not is_empty:
        raise InvalidInput(f"the folder {directory} is not empty; name a new one")


def write(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InvalidInput(f"cannot write {path}: {error.strerror}") from None
