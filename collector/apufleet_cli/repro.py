"""`apufleet repro`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from apufleet import case_ids, follow_ups
from apufleet.errors import InvalidInput
from apufleet.job_options import allow_reset
from apufleet.options import Command, UserPath
from apufleet.printing import markdown
from apufleet.printing.terminal import print_line, print_text
from apufleet.v1.job_pb2 import FollowUp, Job
from apufleet.v1.result_pb2 import VERDICT_ERROR, VERDICT_PASS, CaseResult
from apufleet.verdicts import exit_status
from apufleet_cli.completion import job_ids
from apufleet_cli.connection import with_client
from apufleet_cli.results import wait

if TYPE_CHECKING:
    from apufleet import Client


@click.command(cls=Command)
@click.argument("job_id", metavar="ID", shell_complete=job_ids)
@click.argument("directory", metavar="DIR", type=UserPath(file_okay=False))
@click.option("--case", metavar="PATTERN", help="Which failing case: by default, the first.")
@click.option("--now", is_flag=True, help="Run first, even on a busy host; not on a held one.")
@allow_reset
@with_client
def repro(
    client: "Client", job_id: str, directory: Path, case: str | None, now: bool, allow_reset: bool
) -> None:
    """Have a job's host make a script that shows its failure, and write it with report.md.

    Exits with 0 if the script reproduces the failure, and with 3 if there is none that does.
    """
    job = client.job(job_id)
    if job.spec.HasField("follow_up"):
        raise InvalidInput(
            f"job {job.id} only follows up a failure; `apufleet jobs --verdict fail` lists those"
        )
    failed = _choose(job, case)
    spec = follow_ups.spec_for(job, failed, FollowUp.KIND_REPRO, allow_reset=allow_reset)
    follow_ups.prepare(directory)
    print_line(f"Making a script for {failed.id} on {job.host}.", err=True)
    [ended] = wait(client, client.submit(spec, hosts=job.host, now=now))
    follow_ups.note(failed, ended)
    follow_ups.write(directory / "report.md", markdown.report([job]))
    print_text(failed.details[follow_ups.REPRO])
    answer = follow_ups.answer_of(ended) or CaseResult()
    if script := answer.details.get(follow_ups.SCRIPT):
        follow_ups.write(path := directory / follow_ups.script_name(script), script)
        print_line(f"Wrote {path}, and report.md beside it.")
    if files := answer.details.get(follow_ups.FILES):
        print_line(f"It needs the files in {job.host}:{files} beside it.")
    sys.exit(exit_status([VERDICT_PASS if answer.verdict == VERDICT_PASS else VERDICT_ERROR]))


def _choose(job: Job, pattern: str | None) -> CaseResult:
    for case in filter(follow_ups.can_follow, job.cases):
        if case_ids.matches(case.id, [pattern] if pattern else []):
            return case
    matching = f" matches {pattern!r} and" if pattern else ""
    raise InvalidInput(f"job {job.id} has no failing case that{matching} can be run by itself")
