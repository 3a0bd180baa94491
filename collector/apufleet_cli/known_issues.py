"""`apufleet known-issues add`, `list` and `remove`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from apufleet.errors import InvalidInput
from apufleet.options import PAIR, Group, as_mapping, prevailing
from apufleet.printing import json_form, words
from apufleet.printing.terminal import Cell, print_table, print_text
from apufleet.v1.known_issue_pb2 import KnownIssue
from apufleet_cli.batches import for_each
from apufleet_cli.completion import host_names, job_ids, known_issue_ids
from apufleet_cli.connection import json_option, with_client

if TYPE_CHECKING:
    from apufleet import Client


@click.group("known-issues", cls=Group, default="list")
def known_issues() -> None:
    """Let understood failures warn until the stack changes."""


@known_issues.command()
@click.argument("patterns", metavar="PATTERN...", nargs=-1, required=True)
@click.option("--reason", required=True, metavar="TEXT", help="Why the failure is accepted.")
@click.option("--job", metavar="ID", shell_complete=job_ids, help="On this job's whole stack.")
@click.option(
    "--host", metavar="NAME", shell_complete=host_names, help="On this host's whole stack."
)
@click.option("--runtime", metavar="NAME", help="With --host: not its default runtime, but this.")
@click.option("--stack", type=PAIR, multiple=True, help="On every stack with these components.")
@json_option
@with_client
def add(
    client: "Client",
    patterns: Sequence[str],
    reason: str,
    job: str | None,
    host: str | None,
    runtime: str | None,
    stack: Sequence[tuple[str, str]],
    as_json: bool,
) -> None:
    """Mark cases as a known issue on one stack. Patterns are those of --case.

    \b
    apufleet known-issues add attention/flash --job 3fa9 --reason "reported upstream"
    apufleet known-issues add 'norms/*/bf16' --stack torch=2.12.0 --reason "fixed in 2.13"
    """
    chosen = prevailing("job", "host", "stack")
    if len(chosen) != 1:
        raise InvalidInput("name the stack with exactly one of --job, --host and --stack")
    # A runtime from the config file, meant for `submit`, must not spoil --job or --stack.
    has_runtime = "host" in chosen or "runtime" in prevailing("runtime", *chosen)
    issue = client.add_known_issue(
        patterns,
        reason,
        job=(job or "") if "job" in chosen else "",
        host=(host or "") if "host" in chosen else "",
        runtime=(runtime or "") if has_runtime else "",
        stack=as_mapping(stack, "--stack") if "stack" in chosen else None,
    )
    if as_json:
        click.echo(json_form.dumps(issue))
        return
    print_text(f"Marked known issue {issue.id}: {' '.join(issue.cases)} on {_stack(issue)}.")
    print_text(f"It covers {words.counted(issue.hosts, 'host')} now, from their next jobs on.")


@known_issues.command("list")
@json_option
@with_client
def list_(client: "Client", as_json: bool) -> None:
    """List known issues, with how many hosts still run each stack."""
    issues = list(client.known_issues())
    if as_json:
        click.echo(json_form.dumps(issues))
    elif issues:
        rows = [row for issue in issues for row in _rows(issue)]
        print_table(rows, ["id", "hosts", "marked", "cases, stack and reason"], right=[1])
    else:
        print_text("No known issues.")


@known_issues.command()
@click.argument("ids", metavar="ID...", nargs=-1, required=True, shell_complete=known_issue_ids)
@json_option
@with_client
def remove(client: "Client", ids: Sequence[str], as_json: bool) -> None:
    """Remove known issues, so that their cases fail again."""
    for_each(
        ids,
        client.remove_known_issue,
        lambda issue: f"Removed known issue {issue.id}: {' '.join(issue.cases)}",
        as_json=as_json,
    )


def _stack(issue: KnownIssue) -> str:
    if not issue.fingerprint_digest:
        return words.pairs(issue.stack)
    versions = words.stack(issue.stack)
    return f"stack {issue.fingerprint_digest}" + (f" ({versions})" if versions else "")


def _rows(issue: KnownIssue) -> list[list[Cell]]:
    return [
        [issue.id, str(issue.hosts), words.age(issue.created_at), " ".join(issue.cases)],
        ["", "", "", f"on {_stack(issue)}"],
        ["", "", "", issue.reason],
    ]
