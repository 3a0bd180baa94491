"""How the commands that test this host print their results, and write them to a file."""

from collections.abc import Sequence
from pathlib import Path

import click

from apufleet.errors import InvalidInput
from apufleet.options import UserPath
from apufleet.v1.job_pb2 import Job

_FORMATS = {".md": "markdown", ".xml": "junit"}

output = click.option(
    "--output",
    type=UserPath(dir_okay=False),
    metavar="FILE",
    help="Also write the results here: in --format, or else .md, .xml (JUnit) or JSON.",
)
verbose = click.option("--verbose", "-v", is_flag=True, help="Show every case and all details.")


def check_writable(path: Path | None) -> None:
    """Find it out before the run. An earlier result there stays until the new one is ready."""
    if path:
        _write(path, "a", "")


def show(
    results: Job | Sequence[Job], form: str | None, path: Path | None, *, verbose: bool
) -> None:
    from apufleet.printing.reports import print_report, render

    try:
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
