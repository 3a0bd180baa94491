"""`apufleet checks`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from apufleet.errors import InvalidInput, unknown
from apufleet.format_options import verbose_for
from apufleet.options import Command
from apufleet.parameters import allowed
from apufleet.printing import json_form
from apufleet.printing.terminal import Styled, print_heading, print_line, print_table, print_text
from apufleet.specs import needs_of
from apufleet.v1.check_pb2 import CHECK_KIND_BENCHMARK, Catalogue, Check, Parameter, Suite
from apufleet_cli.completion import check_names, host_names
from apufleet_cli.connection import json_option, with_client

if TYPE_CHECKING:
    from apufleet import Client


@click.command(cls=Command)
@click.argument("names", metavar="[NAME]...", nargs=-1, shell_complete=check_names)
@click.option(
    "--host",
    metavar="NAME",
    shell_complete=host_names,
    help="Only the checks that this host has, or any that matches.",
)
@verbose_for("Give every check's needs and parameters, and the variables.")
@json_option
@with_client
def checks(
    client: "Client", names: Sequence[str], host: str | None, verbose: bool, as_json: bool
) -> None:
    """List the checks, suites and variables that jobs can name.

    Those that you name are shown with their parameters.
    """
    catalogue = client.checks(host or "")
    if names:
        catalogue = _only(names, catalogue)
    if as_json:
        click.echo(json_form.dumps(catalogue))
    elif not catalogue.checks:
        print_text("No checks yet: they come from the agents, and none has connected.")
    elif names or verbose:
        _print_catalogue(catalogue)
    else:
        _print_names(catalogue)


def _only(names: Sequence[str], catalogue: Catalogue) -> Catalogue:
    known = [check.name for check in catalogue.checks] + [suite.name for suite in catalogue.suites]
    for name in names:
        if name not in known:
            raise InvalidInput(unknown("check or suite", name, known))
    suites = [suite for suite in catalogue.suites if suite.name in names]
    wanted = {*names, *(member for suite in suites for member in suite.checks)}
    return Catalogue(
        checks=[each for each in catalogue.checks if each.name in wanted], suites=suites
    )


def _print_names(catalogue: Catalogue) -> None:
    for title, listed in (("Checks", catalogue.checks), ("Suites", catalogue.suites)):
        if listed:
            print_line(Styled(title, "bold"))
            print_table(([Styled(each.name, "cyan"), each.summary] for each in listed), indent=2)
            print_line()
    print_text(
        "`apufleet checks NAME` gives a check's parameters, or a suite's checks. --verbose gives "
        "all of those, and the variables that a job may set."
    )


def _print_catalogue(catalogue: Catalogue) -> None:
    print_line(Styled("Checks", "bold"), ", and what --param K=V sets")
    for check in catalogue.checks:
        _print_check(check)
    if catalogue.suites:
        print_line()
        print_line(Styled("Suites", "bold"))
        print_table(([Styled(s.name, "cyan"), _members(s)] for s in catalogue.suites), indent=2)
    if catalogue.variables:
        print_line()
        print_line(Styled("Variables", "bold"), " that --env and --variant may set, with examples")
        print_table(([f"{each.name}={each.example}"] for each in catalogue.variables), indent=2)


def _print_check(check: Check) -> None:
    print_line()
    kind = " (benchmark)" if check.kind == CHECK_KIND_BENCHMARK else ""
    print_heading("  ", Styled(check.name, "cyan"), kind)
    print_text(check.summary, 4)
    print_text(Styled(f"needs {needs_of(check)}", "dim"), 4)
    print_table(([each.name, _describe(each)] for each in check.parameters), indent=6)


def _describe(parameter: Parameter) -> str:
    gpu, cpu = (text or "left to torch" for text in (parameter.gpu_default, parameter.cpu_default))
    default = gpu if gpu == cpu else f"{gpu}; on the CPU, {cpu}"
    values = allowed(parameter) + "; one or several, with commas" * parameter.many
    return f"{parameter.summary}\ntakes {values}\ndefault {default}"


def _members(suite: Suite) -> str:
    return f"{suite.summary}\n{'a few cases of ' * suite.brief}{', '.join(suite.checks)}"
