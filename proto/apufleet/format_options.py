"""--format, --json and --verbose, for the commands that print results."""

import functools
from collections.abc import Callable
from typing import Any

import click

from apufleet.errors import InvalidInput
from apufleet.options import prevailing

FORMATS = ("table", "json", "markdown", "junit")


def format_options(command: Callable[..., None]) -> Callable[..., None]:
    """The command gets both options as one `form`, which is None if neither was given."""

    @click.option(
        "--format",
        "form",
        type=click.Choice(FORMATS, case_sensitive=False),
        help="A table (the default), JSON, a Markdown bug report or JUnit XML.",
    )
    @click.option("--json", "as_json", is_flag=True, help="Short for --format json.")
    @functools.wraps(command)
    def formatted(form: str | None, as_json: bool, **options: Any) -> None:
        given = prevailing("form", "as_json")
        if len(given) > 1 and form != "json":
            raise InvalidInput(f"--json and --format {form} conflict; give one of them")
        command(form="json" if "as_json" in given else form, **options)

    return formatted


def verbose_for(shows: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """--verbose, with the sentence that says in the help what it adds."""
    return click.option("-v", "--verbose", is_flag=True, help=shows)


def refuse_report(form: str | None, advice: str) -> None:
    """For a command that will have no results. A standing default is no reason to stop it."""
    source = click.get_current_context().get_parameter_source("form")
    if form in ("markdown", "junit") and source is click.core.ParameterSource.COMMANDLINE:
        raise InvalidInput(f"--format {form} is for results; {advice}")
