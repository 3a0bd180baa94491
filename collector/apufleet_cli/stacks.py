"""`apufleet stacks`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from apufleet.choices import split
from apufleet.options import Command, as_mapping
from apufleet.printing import json_form, words
from apufleet.printing.terminal import (
    GAP,
    Cell,
    Styled,
    columns,
    print_line,
    print_table,
    print_text,
    width,
)
from apufleet.stacks import differences
from apufleet.v1.comparison_pb2 import Stack
from apufleet_cli.connection import json_option, with_client
from apufleet_cli.filters import label_filter

if TYPE_CHECKING:
    from apufleet import Client

_STACKS_SHOWN = 20
_MEMBERS_SHOWN = 6
# With more components than this, a table would be too wide.
_COLUMNS = 4


@click.command(cls=Command)
@click.option(
    "--by", multiple=True, metavar="NAME,...", help="Group by these alone, as in kernel,torch."
)
@label_filter
@click.option("--runtime", metavar="NAME", help="Only runtimes of this name.")
@click.option("--verbose", "-v", is_flag=True, help="Every stack, host and component.")
@json_option
@with_client
def stacks(
    client: "Client",
    by: Sequence[str],
    label: Sequence[tuple[str, str]],
    runtime: str | None,
    verbose: bool,
    as_json: bool,
) -> None:
    """Show which hosts run what, by the components that differ."""
    asked = list(filter(None, split(by)))
    found = client.stacks(labels=as_mapping(label, "--label"), runtime=runtime or "", by=asked)
    if as_json:
        click.echo(json_form.dumps(found))
    elif found:
        print_stacks(found, asked, verbose=verbose)
    else:
        print_text("No host matches." if label else "No host has reported a runtime yet.")


def print_stacks(found: Sequence[Stack], asked: Sequence[str], *, verbose: bool) -> None:
    known = [stack for stack in found if asked or stack.fingerprint.components]
    values = [stack.fingerprint.components for stack in known]
    present = dict.fromkeys((name for each in values for name in each), "present")
    names = [change.component for change in differences({}, present)]
    names.sort(key=lambda name: asked.index(name) if name in asked else len(asked))
    shared = {
        name: values[0][name]
        for name in names
        if not asked and len({each.get(name) for each in values}) == 1
    }
    telling = [name for name in names if name not in shared]
    # The runtime's name says nothing while all have the same one.
    named = len({member.runtime for stack in found for member in stack.members}) > 1
    shown = known[: None if verbose else _STACKS_SHOWN]
    if len(telling) <= _COLUMNS and _fit_a_row(shown, telling):
        rows = [
            [str(_hosts([stack])), *_values(stack, telling), _members(stack, named, verbose)]
            for stack in shown
        ]
        print_table(rows, ["hosts", *telling, "where"], right=[0])
    else:
        _print_blocks(shown, telling, named, verbose)
    if rest := known[len(shown) :]:
        more = f"{words.counted(len(rest), 'rarer stack')} on {words.counted(_hosts(rest), 'host')}"
        print_text(f"And {more}: --verbose lists all, and --by kernel,torch makes fewer groups.")
    if shared:
        print_line()
        _print_shared(shared, in_full=verbose or len(known) == 1)
    for stack in found:
        if not asked and not stack.fingerprint.components:
            print_text(Styled(f"Stack not known: {_members(stack, named, verbose)}", "yellow"))


def _fit_a_row(shown: Sequence[Stack], telling: Sequence[str]) -> bool:
    cells = zip(telling, *(_values(stack, telling) for stack in shown), strict=True)
    return sum(len(GAP) + max(map(width, each)) for each in cells) <= columns() - len("hosts")


def _print_blocks(
    shown: Sequence[Stack], telling: Sequence[str], named: bool, verbose: bool
) -> None:
    """The most common stack, and then each of the others by how it differs from that."""
    usual = shown[0].fingerprint.components
    for number, stack in enumerate(shown):
        own = stack.fingerprint.components
        if number:
            print_line()
        hosts = Styled(words.counted(_hosts([stack]), "host"), "bold")
        print_table([[hosts, _members(stack, named, verbose)]])
        names = [name for name in telling if not number or own.get(name) != usual.get(name)]
        rows: list[list[Cell]] = [
            [Styled(name, "dim"), value]
            for name, value in zip(names, _values(stack, names), strict=True)
        ]
        print_table(rows, indent=2)
        if len(names) < len(telling):
            print_text(Styled("and the rest as in the first", "dim"), 2)


def _print_shared(shared: dict[str, str], *, in_full: bool) -> None:
    if in_full:
        print_line(Styled("The same everywhere", "bold"))
        print_table(([Styled(name, "dim"), value] for name, value in shared.items()), indent=2)
    else:
        versions = f", among them {words.stack(shared)}" if words.stack(shared) else ""
        count = words.counted(len(shared), "component")
        print_text(f"The same everywhere: {count}{versions}. --verbose lists them.")


def _values(stack: Stack, names: Sequence[str]) -> list[str]:
    return [stack.fingerprint.components.get(name) or "(none)" for name in names]


def _hosts(found: Sequence[Stack]) -> int:
    return len({member.host for stack in found for member in stack.members})


def _members(stack: Stack, named: bool, verbose: bool) -> str:
    names = [f"{each.host}:{each.runtime}" if named else each.host for each in stack.members]
    if verbose or len(names) <= _MEMBERS_SHOWN + 1:
        return ", ".join(names)
    return f"{', '.join(names[:_MEMBERS_SHOWN])} and {len(names) - _MEMBERS_SHOWN} more"
