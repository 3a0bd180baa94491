"""`apufleet-agent health`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from apufleet.errors import ApufleetError, InvalidInput, unknown
from apufleet.options import DURATION, Command
from apufleet_agent.commands import options


@contextmanager
def _unknown_on_error(ctx: click.Context, as_json: bool) -> Iterator[None]:
    """Report any error as unknown. Status 2 is critical to Nagios, and would drain the host."""
    try:
        yield
    except click.exceptions.Exit:
        raise
    except Exception as error:
        from apufleet_agent.health import printing
        from apufleet_agent.health.assessment import Problem, State, Status

        text = str(error) if isinstance(error, ApufleetError) else repr(error)
        if isinstance(error, click.ClickException):
            text = error.format_message()
        found = Status(State.UNKNOWN, [Problem(State.UNKNOWN, "error", text)])
        click.echo(printing.as_json(found) if as_json else printing.as_line(found, 0))
        ctx.exit(found.state)


def _asks_for_json(args: list[str]) -> bool:
    return any(arg in ("--json", "json", "-ojson") or arg.endswith("=json") for arg in args)


class _Plugin(Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _unknown_on_error(ctx, _asks_for_json(args)):
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with _unknown_on_error(ctx, ctx.params["as_json"]):
            return super().invoke(ctx)


@click.command(cls=_Plugin)
@click.option("--runtime", metavar="NAME", multiple=True, help="Only this one; by default, all.")
@click.option(
    "--max-age", type=DURATION, help="Older checks are stale; 0 for never. By default, 8d."
)
@click.option(
    "--forget",
    metavar="RUNTIME",
    help="With no collector: first drop what `run` found in this runtime, by its name or path.",
)
@options.as_json
@options.agents_state_dir
@options.root
def health(
    runtime: tuple[str, ...],
    max_age: float | None,
    forget: str | None,
    as_json: bool,
    state_dir: Path,
    root: Path,
) -> None:
    """Say in one line whether this host is fit for work. It runs no check.

    Exits as a Nagios plugin: 0 OK, 1 warning, 2 critical, 3 unknown. Critical is this host's own
    failure, a fault that the GPU has not recovered from, or a stuck worker. On a host with no
    collector, it goes by what `run` has found.
    """
    from apufleet_agent.health import printing, without_collector
    from apufleet_agent.health.assessment import assess
    from apufleet_agent.health.gathering import gather

    if forget:
        if not (local := gather(state_dir, root).local):
            raise InvalidInput("--forget is for a host with no collector, and this one has one")
        without_collector.forget(local, forget)
    evidence = gather(state_dir, root, fresh=True)
    known = evidence.saved.runtimes
    if known and (missing := [name for name in runtime if name not in known]):
        raise InvalidInput(unknown("runtime", missing[0], known))
    found = assess(evidence, runtime, max_age)
    click.echo(printing.as_json(found) if as_json else printing.as_line(found, evidence.now))
    click.get_current_context().exit(found.state)
