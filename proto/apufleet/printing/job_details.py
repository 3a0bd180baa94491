"""All that is recorded of one job, for --verbose."""

from collections.abc import Mapping

from apufleet.printing import attempts, tables, words
from apufleet.printing.cases import print_in_full, print_troubles
from apufleet.printing.sections import print_section
from apufleet.printing.terminal import (
    Cell,
    Styled,
    columns,
    print_heading,
    print_line,
    print_table,
    print_text,
)
from apufleet.v1.job_pb2 import Job


def print_details(job: Job) -> None:
    if attempts.are_unusual(job):
        print_line()
        print_line(Styled("attempts", "bold"))
        print_table(attempts.rows(job, verbose=True), indent=2)
    if job.attempts:
        latest = job.attempts[-1]
        _print_facts(f"fingerprint {latest.fingerprint.digest}", latest.fingerprint.components)
        for environment in latest.environments:
            _print_facts(f"worker's variables {environment.variant}", environment.variables)
    for section in tables.of_job(job, columns(), verbose=True):
        print_section(section)
    stack = words.fingerprint(job)
    for case in job.cases:
        if case.verdict not in words.TROUBLE and (case.details or "\n" in case.message):
            print_in_full(case, stack)
    print_troubles(job.cases, stack, verbose=True)
    _print_kernel_events(job)
    if job.superseded_cases:
        print_line()
        print_text(words.superseded(job))
        for section in tables.of_cases(job.superseded_cases, columns(), verbose=True):
            print_section(section)


def _print_kernel_events(job: Job) -> None:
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
    if rows:
        print_line()
        print_line(Styled("kernel events during the run", "bold"))
        print_table(rows, indent=2)


def _print_facts(title: str, values: Mapping[str, str]) -> None:
    if values:
        print_line()
        print_heading(Styled(title.strip(), "bold"))
        print_table(
            ([Styled(key, "dim"), value] for key, value in sorted(values.items())), indent=2
        )
