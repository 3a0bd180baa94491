"""`apufleet compare`."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import click

from apufleet.errors import Exit, InvalidInput, NotFound, quoted
from apufleet.options import Command
from apufleet.policy.comparison import Side, compare_sides
from apufleet.printing import json_form, words
from apufleet.printing.comparisons import exit_status, print_comparison
from apufleet.printing.terminal import Styled, print_line, print_text, safe
from apufleet.specs import check_patterns
from apufleet.v1.comparison_pb2 import CompareResponse
from apufleet.v1.job_pb2 import Job
from apufleet.v1.result_pb2 import VERDICT_FAIL
from apufleet_cli import job_files
from apufleet_cli.completion import comparable_names
from apufleet_cli.connection import json_option, with_client
from apufleet_cli.qualify import SLOWDOWN

if TYPE_CHECKING:
    from apufleet import Client

_OWN_OPTIONS = ("before", "after", "case", "max_slowdown", "verbose", "as_json")
_NAMED = 6


def _with_client_unless_files(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options of `with_client`, but look for no token or collector for two files."""
    connected = with_client(command)

    @functools.wraps(connected)
    def either(**options: Any) -> None:
        if all(job_files.which_are_files([options["before"], options["after"]])):
            command(client=None, **{name: options[name] for name in _OWN_OPTIONS})
        else:
            connected(**options)

    return either


@click.command(cls=Command)
@click.argument("before", shell_complete=comparable_names)
@click.argument("after", shell_complete=comparable_names)
@click.option("--case", multiple=True, metavar="PATTERN", help="Only the cases that match.")
@click.option("--max-slowdown", type=SLOWDOWN, help="Also fail if a speed loses more, as in 10%.")
@click.option("--verbose", "-v", is_flag=True, help="Every row, and the cases of one side alone.")
@json_option
@_with_client_unless_files
def compare(
    client: "Client | None",
    before: str,
    after: str,
    case: Sequence[str],
    max_slowdown: float | None,
    verbose: bool,
    as_json: bool,
) -> None:
    """Compare two files, jobs, hosts or runtimes, case by case.

    \b
    apufleet compare before.json after.json         two files, with no collector
    apufleet compare 3fa9 c07e                      two jobs
    apufleet compare halo-1 halo-2                  two hosts' latest results
    apufleet compare halo-1:stable halo-1:nightly   two runtimes

    Exits with 1 if a case that worked before fails after, and with 3 if such a case could not be
    tested or the two have no case in common. With --max-slowdown, it is also 1 for a speed that
    surely loses more, and 3 if one seems to or most cases are unmatched.
    """
    are_files = job_files.which_are_files([before, after])
    incomplete: list[Job] = []
    if client and not any(are_files):
        responses, several = [client.compare(before, after, cases=case)], False
    else:
        check_patterns(case)
        (old, _), (new, incomplete) = (
            _stored(client, name) if client and not is_file else job_files.read(name)
            for name, is_file in zip((before, after), are_files, strict=True)
        )
        several = min(len(old), len(new)) > 1
        responses = _compare_files(old, new, case)
    if as_json:
        click.echo(json_form.dumps(responses if several else responses[0]))
    else:
        for number, response in enumerate(responses):
            if number:
                print_line()
            print_comparison(response, verbose=verbose, max_slowdown=max_slowdown)
    statuses = {exit_status(response, max_slowdown) for response in responses}
    for job in incomplete:
        place, why = f"{job.host}:{job.spec.runtime}", f": {job.reason}" * bool(job.reason)
        said = f"After, {place} was not tested in full; its job is {words.state(job)}{why}"
        if as_json:
            print_line(safe(said), err=True)
        else:
            print_text(Styled(safe(said), "magenta"))
        lost = job.verdict == VERDICT_FAIL and not job.cases
        statuses.add(Exit.FAILED if lost else Exit.UNTESTED)
    sys.exit(Exit.FAILED if Exit.FAILED in statuses else max(statuses))


def _stored(client: "Client", name: str) -> job_files.Contents:
    try:
        job = client.job(name)
    except InvalidInput as error:
        raise NotFound(f"{quoted(name)} is neither a file nor a job: {error}") from None
    return job_files.contents_of([job], f"job {job.id}")


def _compare_files(
    before: list[Side], after: list[Side], patterns: Sequence[str]
) -> list[CompareResponse]:
    pairs = list(job_files.pair_up(before, after))
    left = "; ".join(
        f"{name} has {_places(sides)}"
        for name, sides in (("before", before), ("after", after))
        if sides
    )
    if not pairs:
        raise InvalidInput(f"{left}; choose one of each, as in FILE:HOST or FILE:RUNTIME")
    if left:
        print_line(f"Left out, with no match on the other side: {left}", err=True)
    return [compare_sides(old, new, patterns) for old, new in pairs]


def _places(sides: Sequence[Side]) -> str:
    names = [f"{side.subject.host}:{side.subject.runtime}" for side in sides]
    more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
    return safe(", ".join(names[:_NAMED])) + more
