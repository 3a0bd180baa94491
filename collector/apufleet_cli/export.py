"""`apufleet export`."""

import csv
import io
import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import click

from apufleet.errors import InvalidInput, Unavailable, unknown
from apufleet.options import SINCE, Command, UserPath, as_mapping
from apufleet.printing import json_form, spreadsheets, words
from apufleet.printing.terminal import print_line, safe
from apufleet.v1.comparison_pb2 import Result
from apufleet_cli.completion import job_ids
from apufleet_cli.connection import json_option, with_client
from apufleet_cli.filters import host_filter, typed_label_filter

if TYPE_CHECKING:
    from apufleet import Client

_FORMATS = {"jsonl": "jsonl", "json": "jsonl", "csv": "csv"}
# The other commands' formats, which a shared config file or variable may hold.
_REPORT_FORMATS = ("table", "markdown", "junit")


@click.command(cls=Command)
@click.argument("patterns", metavar="[CASE]...", nargs=-1)
@host_filter
@typed_label_filter
@click.option("--job", metavar="ID", shell_complete=job_ids, help="Only this job's results.")
@click.option("--since", type=SINCE, help="Only results since then, as in 7d or 2026-12-24.")
@click.option(
    "--format", "form", metavar="jsonl|csv", help="JSON Lines, unless --output ends in .csv."
)
@click.option(
    "--output", "-o", type=UserPath(dir_okay=False), metavar="FILE", help="Write to this file."
)
@json_option
@with_client
def export(
    client: "Client",
    patterns: Sequence[str],
    host: str | None,
    label: Sequence[tuple[str, str]],
    job: str | None,
    since: datetime | None,
    form: str | None,
    output: Path | None,
    as_json: bool,
) -> None:
    """Write results as JSON Lines or CSV, oldest first.

    \b
    apufleet export matmul --host halo-3 --since 30d --output matmul.csv
    apufleet export | jq 'select(.case.verdict == "VERDICT_FAIL")'
    """
    as_csv = _format(form, output, as_json) == "csv"
    results = client.results(
        patterns, host=host or "", labels=as_mapping(label, "--label"), job=job or "", since=since
    )
    # Ask before the file is opened, so that a refusal leaves an older export as it was.
    results = itertools.chain(list(itertools.islice(results, 1)), results)
    to_file = output if output != Path("-") else None
    try:
        if to_file:
            with to_file.open("wb") as file:
                count = _write(results, file, as_csv)
        else:
            count = _write(results, sys.stdout.buffer, as_csv)
    except BrokenPipeError:
        raise
    except OSError as error:
        where = safe(str(to_file or "the output"))
        raise Unavailable(f"cannot write {where}: {error.strerror}") from None
    if to_file:
        print_line(f"Wrote {words.counted(count, 'result')} to {to_file}.", err=True)
        if str(to_file) in _FORMATS:
            print_line(f"Here -o names a file. To print them: --format {to_file}", err=True)
    elif not count:
        print_line("No result matches.", err=True)


def _format(form: str | None, output: Path | None, as_json: bool) -> str:
    source = click.get_current_context().get_parameter_source("form")
    typed = source is click.core.ParameterSource.COMMANDLINE
    if not form or (not typed and (as_json or form in _REPORT_FORMATS)):
        return "csv" if output and output.suffix.lower() == ".csv" and not as_json else "jsonl"
    if form.lower() not in _FORMATS:
        raise InvalidInput(unknown("format", form, ["jsonl", "csv"]))
    if as_json and form.lower() == "csv":
        raise InvalidInput("give either --json or --format csv")
    return _FORMATS[form.lower()]


def _write(results: Iterator[Result], file: BinaryIO, as_csv: bool) -> int:
    """Always in UTF-8, whatever the terminal's encoding."""
    count = 0
    if as_csv:
        file.write(_csv([spreadsheets.COLUMNS]))
    for result in results:
        count += 1
        if as_csv:
            file.write(_csv(spreadsheets.rows(result)))
        else:
            file.write(f"{json_form.dumps(result, indent=None)}\n".encode())
    file.flush()
    return count


def _csv(rows: Iterable[Sequence[str | float]]) -> bytes:
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue().encode()
