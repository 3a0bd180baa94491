"""Results in the format that was asked for."""

import contextlib
import io
from collections.abc import Sequence

import click

from apufleet.printing import json_form, junit, markdown
from apufleet.printing.jobs import print_job
from apufleet.printing.several_jobs import print_results
from apufleet.v1.job_pb2 import Job


def render(results: Job | Sequence[Job], form: str, *, verbose: bool = False) -> str:
    """The text of a file. In JSON, one job is an object and a sequence is an array."""
    jobs = [results] if isinstance(results, Job) else results
    if form == "json":
        return json_form.dumps(results) + "\n"
    if form == "markdown":
        return markdown.report(jobs, verbose=verbose)
    if form == "junit":
        return junit.report(jobs)
    with contextlib.redirect_stdout(io.StringIO()) as text:
        print_report(results, None, verbose=verbose)
    return text.getvalue()


def print_report(results: Job | Sequence[Job], form: str | None, *, verbose: bool) -> None:
    if form in (None, "table"):
        if isinstance(results, Job):
            print_job(results, verbose=verbose)
        else:
            print_results(results, verbose=verbose)
    elif form:
        # As bytes, so that a report is UTF-8 in any locale.
        click.echo(render(results, form, verbose=verbose).encode(), nl=False)
