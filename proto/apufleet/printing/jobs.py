"""One job and its results, for people."""

from apufleet import verdicts
from apufleet.printing import (
    attempts,
    case_names,
    incidents,
    published,
    sensors,
    since_last_run,
    skips,
    tables,
    troubles,
    words,
)
from apufleet.printing.families import grouped
from apufleet.printing.job_details import print_details
from apufleet.printing.sections import print_section
from apufleet.printing.terminal import (
    Styled,
    clipped,
    columns,
    print_heading,
    print_line,
    print_table,
    print_text,
)
from apufleet.quantities import format_duration
from apufleet.v1 import job_pb2
from apufleet.v1.job_pb2 import Job
from apufleet.v1.result_pb2 import (
    VERDICT_ERROR,
    VERDICT_FAIL,
    VERDICT_PASS,
    VERDICT_WARN,
    CaseResult,
)

_SKIP_REASONS = 5
# A failure leaves less of the screen.
_SKIP_REASONS_AFTER_A_FAILURE = 2
_FACT_LINES = 4
_OUTCOMES = {
    VERDICT_WARN: "Cases warned:",
    VERDICT_ERROR: "Cases not tested:",
    VERDICT_FAIL: "Cases failed:",
}


def print_job(job: Job, *, verbose: bool = False) -> None:
    """Print a summary to stdout. `verbose` gives every case, all details and the whole stack."""
    _print_header(job, facts(job) if verbose else _main_facts(job))
    if verbose:
        print_details(job)
    else:
        _print_results(job)
    if warning := sensors.contention(job.cases):
        print_line()
        print_text(Styled(f"Warning: {warning}", "yellow"))
    since_last_run.print_changes([job], verbose=verbose)
    if job.cases or job.verdict:
        print_line()
        if job.cases and not verbose:
            _print_hint(job)
        _print_outcomes(job)
        _print_known_faults(job)
        _print_total(job)


def facts(job: Job) -> dict[str, str]:
    """What was asked for, and where. Those that do not apply are empty."""
    spec = job.spec
    seed = f", seed {spec.seed}" if spec.HasField("seed") else ""
    waiting = job.state == job_pb2.JOB_STATE_QUEUED
    is_rerun = job.rerun and not spec.HasField("follow_up")
    return {
        "waiting" if waiting else "reason": words.reason_of(job),
        "harm": attempts.harm(job),
        "now": words.activity(job) if job.progress.check and not job.HasField("ended_at") else "",
        "schedule": job.schedule,
        "rerun": "queued by the collector, to confirm or dismiss a change in speed" * is_rerun,
        "follows up": spec.follow_up.case_id
        and f"{spec.follow_up.case_id}, and counts for nothing",
        "by": job.created_by if job.created_by != "anonymous" else "",
        "checks": " ".join(spec.checks),
        "runtime": f"{spec.runtime}, device {','.join(spec.devices)}{seed}",
        "params": words.pairs(spec.params),
        "cases": " ".join(spec.cases),
        "env": words.pairs(spec.env),
        "strict": "known upstream faults fail" * spec.strict,
        "stack": words.stack(words.fingerprint(job).components),
        "created": words.moment(job.created_at) if job.HasField("created_at") else "",
        "expires": words.moment(job.deadline) if waiting and job.HasField("deadline") else "",
    }


def _main_facts(job: Job) -> dict[str, str]:
    found = facts(job) | {"attempts": attempts.in_brief(job)}
    if "reason" in found:
        reason = words.own_reason(job, job.reason)
        found["reason"] = "" if attempts.harm(job) and reason == job.reason else reason
    if not words.is_stored(job):
        found["created"] = ""
    return {key: clipped(text, columns() - 12, _FACT_LINES) for key, text in found.items()}


def _print_header(job: Job, told: dict[str, str]) -> None:
    verdict = words.verdict(job.verdict)
    title = " ".join(filter(None, ["Job", job.id, job.host and f"on {job.host}"]))
    state = f": {words.state(job)}" + ", " * bool(verdict.text)
    print_heading(Styled(title, "bold"), state, verdict)
    print_table(([Styled(key, "dim"), text] for key, text in told.items() if text), indent=2)


def _print_results(job: Job) -> None:
    told = [case for case in job.cases if not _is_excused(case)]
    troubles.print_alike([Job(spec=job.spec, verdict=job.verdict, cases=told)])
    incidents.print_kernel_events([job])
    for section in [*tables.of_summary(job, columns()), *published.sections(job)]:
        print_section(section)
    bad = job.verdict in (VERDICT_FAIL, VERDICT_ERROR)
    skips.print_skips([job], _SKIP_REASONS_AFTER_A_FAILURE if bad else _SKIP_REASONS)
    if job.superseded_cases:
        print_line()
        print_text(words.superseded(job))


def _print_outcomes(job: Job) -> None:
    """The cases that passed, counted by check if there are several, and the others by name."""
    by_verdict = grouped(job.cases, lambda case: case.verdict)
    rows = []
    if VERDICT_PASS in by_verdict and len({case.check for case in job.cases}) > 1:
        passes = grouped(by_verdict[VERDICT_PASS], lambda case: case.check)
        counts = ", ".join(f"{check} ({len(cases):,})" for check, cases in passes.items())
        rows.append(["Cases passed:", counts])
    rows += [
        [title, case_names.named(by_verdict[verdict], 2 * (columns() - 24))]
        for verdict, title in _OUTCOMES.items()
        if verdict in by_verdict
    ]
    print_table(rows)


def _is_excused(case: CaseResult) -> bool:
    return case.verdict == VERDICT_WARN and verdicts.KNOWN_FAULT in case.details


def _print_known_faults(job: Job) -> None:
    """Last, and once for each fault, since the exit status does not show them."""
    met = filter(_is_excused, job.cases)
    for first, *more in grouped(met, lambda case: case.details[verdicts.KNOWN_FAULT]).values():
        print_text(Styled(f"Known fault: {first.message}", "yellow"))
        cases = first.id + f" and {words.counted(len(more), 'more case')}" * bool(more)
        print_text(f"{cases}; see {first.details.get('source', 'the manual')}", indent=2)


def _print_hint(job: Job) -> None:
    how = f"`apufleet show {job.id[:8]} --verbose`" if words.is_stored(job) else "--verbose"
    print_text(Styled(f"{how} shows every case and all details.", "dim"))


def _print_total(job: Job) -> None:
    verdict = words.shout(job.verdict)
    seconds = sum(attempt.seconds for attempt in job.attempts)
    total = words.tally_of(job) or "no case ran"
    total += f" in {format_duration(seconds)}" if seconds else ""
    if job.state in (job_pb2.JOB_STATE_CANCELLED, job_pb2.JOB_STATE_EXPIRED):
        total += f"; {words.state(job)}" + ", so the rest was not run" * bool(job.cases)
    print_heading(verdict if verdict.text else "So far", f": {total}")
