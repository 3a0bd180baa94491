"""`apufleet-agent hold`."""

import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import click

from apufleet.errors import InvalidInput, quoted
from apufleet.names import check_name
from apufleet.options import DURATION, Command
from apufleet.printing.terminal import print_line, print_table, safe
from apufleet_agent.commands import options
from apufleet_agent.holds import files, holder

_COMMAND = "apufleet.hold.command"
_FORMS = "use `hold NAME --for 2h`, `hold --release NAME` or `hold -- COMMAND`"


class _WithCommand(Command):
    """A command that keeps what follows `--`, which alone tells a command from a name."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if "--" in args:
            at = args.index("--")
            args, ctx.meta[_COMMAND] = args[:at], args[at + 1 :]
        return super().parse_args(ctx, args)


@click.command(cls=_WithCommand)
@click.argument("names", nargs=-1, metavar="[NAME | -- COMMAND...]")
@click.option("--for", "seconds", type=DURATION, help="How long the hold NAME lasts from now.")
@click.option("--release", is_flag=True, help="End the hold NAME.")
@click.option("--list", "listing", is_flag=True, help="Show the holds, as with no arguments.")
@click.option(
    "--patience",
    type=DURATION,
    default="30s",
    help="Give up if the worker is not gone after this long: 30s.",
)
@options.agents_state_dir
def hold(
    names: tuple[str, ...],
    seconds: float | None,
    release: bool,
    listing: bool,
    patience: float,
    state_dir: Path,
) -> None:
    """Keep this host free of checks, while a command runs or for a time.

    \b
      apufleet-agent hold -- make test
      apufleet-agent hold ci-42 --for 2h
      apufleet-agent hold --release ci-42

    It returns, or starts the command, only once the agent's worker is gone, and exits with 3 if
    that cannot be had.
    """
    context = click.get_current_context()
    command: list[str] | None = context.meta.get(_COMMAND)
    # A length from the config or the environment is only a default for named holds.
    timed = context.get_parameter_source("seconds") is click.core.ParameterSource.COMMANDLINE
    modes = [timed, release, listing, command is not None]
    if sum(modes) > 1 or len(names) > 1 or (names and (listing or command is not None)):
        raise InvalidInput(f"these do not go together; {_FORMS}")
    if command == [] or (command and not command[0]):
        raise InvalidInput("no command follows the --")
    if (timed or release) and not names:
        raise InvalidInput(f"the hold needs a name; {_FORMS}")
    with holder.explained(state_dir):
        if command:
            holder.hold_while_alive(state_dir, holder.label(command), patience)
        elif release:
            _release(state_dir, check_name("hold", names[0]))
        elif names:
            _take(state_dir, check_name("hold", names[0]), seconds, patience)
        else:
            _list(state_dir)
        if not files.is_locked(state_dir / files.WATCHER_LOCK):
            click.echo(
                f"Note: no agent is taking jobs with the state directory {safe(str(state_dir))}. "
                "One that starts there will heed its holds; for one that runs with another, "
                "give its --state-dir or --config.",
                err=True,
            )
    if command:
        _become(command)


def _take(state_dir: Path, name: str, seconds: float | None, patience: float) -> None:
    if not seconds:
        raise InvalidInput(f"the hold {quoted(name)} needs a length above 0; {_FORMS}")
    taken = holder.hold_for(state_dir, name, seconds, patience)
    print_line(f"Held: {taken.description}" if taken else f"The hold {name} has already run out.")


def _release(state_dir: Path, name: str) -> None:
    released = holder.release(state_dir, name)
    print_line(
        f"Released {name}." if released else f"There is no hold {name}; it may have run out."
    )


def _list(state_dir: Path) -> None:
    if active := files.active_holds(state_dir):
        print_table([["" if h.uid is None else f"uid {h.uid}", h.description] for h in active])
    else:
        print_line("No holds.")


def _become(command: Sequence[str]) -> NoReturn:
    """Replace this process with the command, which so gets its signals and gives its status."""
    # Python ignores these two, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    # The environment as it was before Python and this package added to it.
    entries = (
        each.partition(b"=") for each in Path("/proc/self/environ").read_bytes().split(b"\0")
    )
    try:
        os.execvpe(command[0], list(command), {name: value for name, _, value in entries if name})
    except OSError as error:
        click.echo(f"Error: cannot run {quoted(command[0])}: {error.strerror}", err=True)
        # As a shell would.
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)
