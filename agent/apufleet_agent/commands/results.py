"""How the commands that test this host print their results, and write them to a file."""

from collections.abc import Sequence
from pathlib import Path

import click

from apufleet import follow_ups
from apufleet.errors import InvalidInput
from apufleet.options import UserPath
from apufleet.v1.job_pb2 import Job
from apufleet.v1.result_pb2 import VERDICT_FAIL

_FORMATS = {".md": "markdown", ".xml": "junit"}

output = click.option(
    "--output",
    type=UserPath(dir_okay=False),
    metavar="FILE",
    help="Also write the results here: in --format, or else .md, .xml (JUnit) or JSON.",
)
verbose = click.option("--verbose", "-v", is_flag=True, help="Show every case and all details.")


def check_writable(path: Path | None, repro: Path | None) -> None:
    """Find it out before the run. An earlier result there stays until the new one is ready."""
    if repro:
        follow_ups.prepare(repro)
    if path:
        _write(path, "a", "")


def show(
    results: Job | Sequence[Job],
    form: str | None,
    path: Path | None,
    repro: Path | None,
    *,
    verbose: bool,
) -> None:
    """`repro` is the folder of --repro, which gets report.md if anything has failed."""
    from apufleet.printing.reports import print_report, render

    try:
        jobs = [results] if isinstance(results, Job) else results
        if repro and any(job.verdict == VERDICT_FAIL for job in jobs):
            _write(repro / "report.md", "w", render(results, "markdown"))
        if path:
            written = form or _FORMATS.get(path.suffix.lower(), "json")
            _write(path, "w", render(results, written, verbose=verbose))
    finally:
        print_report(results, form, verbose=verbose)


def _write(path: Path, mode: str, text: str) -> None:
    try:
        with open(path, mode, encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise InvalidInput(f"cannot write {path}: {error.strerror}") from None
