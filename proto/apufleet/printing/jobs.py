"""One job and its results, for people."""

from collections.abc import Mapping

from apufleet import verdicts
from apufleet.printing import attempts, sensors, tables, words
from apufleet.printing.cases import print_in_full, print_troubles
from apufleet.printing.families import grouped
from apufleet.printing.sections import print_section
from apufleet.printing.terminal import Cell, Styled, columns, print_line, print_table, print_text
from apufleet.quantities import format_duration
from apufleet.v1 import job_pb2
from apufleet.v1.job_pb2 import Job

_EVENTS_SHOWN = 10


def print_job(job: Job, *, verbose: bool = False) -> None:
    """Print to stdout. `verbose` adds every case, all details and the whole stack."""
    _print_header(job)
    usual = (job_pb2.ATTEMPT_OUTCOME_COMPLETED, job_pb2.ATTEMPT_OUTCOME_UNSPECIFIED)
    if len(job.attempts) > 1 or any(each.outcome not in usual for each in job.attempts):
        print_line()
        print_line(Styled("attempts", "bold"))
        print_table(attempts.rows(job, verbose=verbose), indent=2)
    if verbose and job.attempts:
        latest = job.attempts[-1]
        _print_facts(f"fingerprint {latest.fingerprint.digest}", latest.fingerprint.components)
        for environment in latest.environments:
            _print_facts(f"worker's variables {environment.variant}", environment.variables)
    for section in tables.of_job(job, columns(), verbose=verbose):
        print_section(section)
    stack = words.fingerprint(job)
    for case in job.cases:
        if verbose and case.verdict not in words.TROUBLE and (case.details or "\n" in case.message):
            print_in_full(case, stack)
    print_troubles(job.cases, stack, verbose=verbose)
    _print_kernel_events(job, verbose)
    if job.superseded_cases:
        print_line()
        earlier = words.tally(verdicts.tally(case.verdict for case in job.superseded_cases))
        print_text(f"Not counted, since the stack changed and the job started again: {earlier}")
        if verbose:
            for section in tables.of_cases(job.superseded_cases, columns(), verbose=True):
                print_section(section)
    if warning := sensors.contention(job.cases):
        print_line()
        print_text(Styled(f"Warning: {warning}", "yellow"))
    _print_known_faults(job)
    if job.cases:
        _print_total(job)


def facts(job: Job) -> dict[str, str]:
    """What was asked for, and where. Those that do not apply are empty."""
    spec = job.spec
    seed = f", seed {spec.seed}" if spec.HasField("seed") else ""
    waiting = job.state == job_pb2.JOB_STATE_QUEUED
    return {
        "waiting" if waiting else "reason": job.reason,
        "harm": attempts.harm(job),
        "now": words.activity(job) if job.progress.check and not job.HasField("ended_at") else "",
        "schedule": job.schedule,
        "rerun": "queued by the collector, to confirm or dismiss a change in speed" * job.rerun,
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


def _print_header(job: Job) -> None:
    verdict = words.verdict(job.verdict)
    title = " ".join(filter(None, ["Job", job.id, job.host and f"on {job.host}"]))
    print_line(Styled(title, "bold"), f": {words.state(job)}", ", " * bool(verdict.text), verdict)
    print_table(([Styled(key, "dim"), text] for key, text in facts(job).items() if text), indent=2)


def _print_kernel_events(job: Job, verbose: bool) -> None:
    rows: list[list[Cell]] = [
        [
            f"attempt {attempt.number}" if len(job.attempts) > 1 else "",
            Styled(f"[{event.seconds_since_boot:.3f}]", "dim"),
            event.pci,
            event.kind,
            words.culprit(event),
            event.message,
        ]
        for attempt in job.attempts
        for event in attempt.kernel_events
    ]
    if not rows:
        return
    print_line()
    print_line(Styled("kernel events during the run", "bold"))
    print_table(rows if verbose else rows[:_EVENTS_SHOWN], indent=2)
    if not verbose and len(rows) > _EVENTS_SHOWN:
        print_text(f"and {len(rows) - _EVENTS_SHOWN} more, which --verbose shows", indent=2)


def _print_known_faults(job: Job) -> None:
    """Last, and once for each fault, since the exit status does not show them."""
    met = (case for case in job.cases if verdicts.KNOWN_FAULT in case.details)
    for first, *more in grouped(met, lambda case: case.details[verdicts.KNOWN_FAULT]).values():
        print_line()
        print_text(Styled(f"Known fault: {first.message}", "yellow"))
        cases = first.id + f" and {len(more)} more" * bool(more)
        print_text(f"{cases}; see {first.details.get('source', 'the manual')}", indent=2)


def _print_facts(title: str, values: Mapping[str, str]) -> None:
    if values:
        print_line()
        print_line(Styled(title.strip(), "bold"))
        print_table(
            ([Styled(key, "dim"), value] for key, value in sorted(values.items())), indent=2
        )


def _print_total(job: Job) -> None:
    verdict = words.verdict(job.verdict)
    total = words.tally(verdicts.tally(case.verdict for case in job.cases))
    seconds = sum(attempt.seconds for attempt in job.attempts)
    print_line()
    print_line(
        Styled(verdict.text.upper() or "So far", verdict.style),
        f": {total}",
        f" in {format_duration(seconds)}" if seconds else "",
    )
