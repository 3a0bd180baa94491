"""The options of `apufleet up`, and which of its jobs they call for."""

import contextlib
import os
import shutil
import signal
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from apufleet import up_files
from apufleet.errors import ApufleetError, InvalidInput, Unavailable
from apufleet.names import COLLECTOR_PORT, check_name, parse_address
from apufleet.options import Command, Parsed, ProgramPath, UserPath
from apufleet.printing.terminal import print_line, print_text
from apufleet.quantities import parse_duration
from apufleet_cli import daemons
from apufleet_cli.up import box, service, watching
from apufleet_cli.up.preparation import prepare
from apufleet_cli.up.printing import Follower, print_overview
from apufleet_cli.up.settings import FORGETTABLE, Settings, load, save


class _Up(Command):
    """Its config is the agent's, so APUFLEET_CONFIG, which is for other commands, is left alone."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.params[-1] = click.Option(
            ["--config"],
            type=UserPath(dir_okay=False),
            help="A config of the agent's, as for toolbox runtimes. It may have `notify` too.",
        )


def _as_typed(name: str, check: Callable[[str], object]) -> Parsed:
    return Parsed(name, lambda text: (check(text), text)[1])


@click.command(cls=_Up)
@click.option(
    "--python", type=ProgramPath(), help="An interpreter, or a virtual environment, with torch."
)
@click.option("--llama-cpp", type=UserPath(), metavar="DIR", help="The folder with llama-server.")
@click.option("--ollama", metavar="URL", help="A running Ollama on this machine.")
@click.option("--server", metavar="URL", help="A running llama-server, or one with OpenAI's API.")
@click.option("--device", metavar="gpu|cpu", help="By default, the GPU if there is one.")
@click.option(
    "--notify",
    metavar="URL",
    multiple=True,
    help="Where to send messages, such as ntfy://HOST/TOPIC. These replace the earlier ones.",
)
@click.option(
    "--settle",
    type=_as_typed("DURATION", parse_duration),
    help="How long the machine must be quiet before it counts as idle: 2m.",
)
@click.option(
    "--name",
    type=_as_typed("NAME", lambda text: check_name("host", text)),
    help="What to call this machine, at the first start; by default, its host name.",
)
@click.option(
    "--forget",
    type=click.Choice(FORGETTABLE),
    metavar="OPTION",
    multiple=True,
    help=f"Drop what was given or found earlier for one of {', '.join(FORGETTABLE)}.",
)
@click.option("--install", is_flag=True, help="Run as a systemd user service, from now on.")
@click.option("--uninstall", is_flag=True, help="Stop and remove the service. The history stays.")
def up(forget: Sequence[str], install: bool, uninstall: bool, **options: Any) -> None:
    """Watch this machine: test it nightly and after each update, and serve its page.

    At the first start it looks for torch in the active environment and for llama.cpp on PATH,
    unless you name a runtime. It remembers its options, and the other commands find it by
    themselves. If it is running already, this prints its link.
    """
    given = {key.replace("_", "-"): _lasting(value) for key, value in options.items() if value}
    if uninstall:
        if install or forget:
            raise InvalidInput("--uninstall goes with neither --install nor --forget")
        _uninstall()
        return
    before = load()
    wanted = before.changed(given, forget)
    if before.name not in ("", wanted.name) and up_files.collector_dir().exists():
        raise InvalidInput(
            f"the history is that of {before.name}; `apufleet rename` changes its name"
        )
    if install:
        _install(wanted, before)
        return
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Unless under nohup.
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), watching.turn() as turn:
        if isinstance(turn, up_files.Running):
            _say_running(turn, has_changes=load().changed(given, forget) != load())
            return
        prepared = prepare(load().changed(given, forget), before)
        save(prepared.settings)
        if "notify" in given:
            _start_afresh()
        watching.watch(prepared, turn)


def _lasting(value: Any) -> Any:
    """Make a path mean the same in any directory, and with any PATH."""
    if not isinstance(value, Path):
        return value
    # Links are kept: a venv is found by its own.
    is_program = click.get_current_context().params["python"] is value
    return os.path.abspath((is_program and shutil.which(value)) or value)


def _start_afresh() -> None:
    """Go on without the options, since every user can read a command line."""
    command = daemons.command("apufleet_cli", "up")
    env = {name: value for name, value in os.environ.items() if not name.startswith("APUFLEET_")}
    os.execve(command[0], command, env)


def _say_running(running: up_files.Running, has_changes: bool) -> None:
    already = f"`apufleet up` is running already, as process {running.pid}"
    if has_changes:
        how = "add --install" if service.unit_path().exists() else "stop it, and run this again"
        raise InvalidInput(f"{already}, at {running.page}. Nothing was changed; to do so, {how}")
    print_text(f"{already}.")
    _print_running(running, ())


def _print_running(running: up_files.Running, advice: Sequence[str]) -> None:
    with box.client_of(parse_address(running.address, COLLECTOR_PORT)) as client:
        print_overview(client, load(), running.page, advice)
        print_line()
        Follower(client, []).print_start()


def _install(wanted: Settings, before: Settings) -> None:
    settings, advice, of_workers, _ = prepare(wanted, before)
    pid, running = service.main_pid(), up_files.running()
    if running and running.pid != pid:
        raise InvalidInput(f"`apufleet up` is running as process {running.pid}; stop it first")
    unit = service.unit_path()
    earlier = unit.read_bytes() if unit.exists() else None
    variables = service.environment(of_workers)
    try:
        save(settings)
        service.install(variables)
        if not (running := up_files.running()):
            raise Unavailable("the service ended as soon as it had started")
    except (ApufleetError, KeyboardInterrupt):
        with contextlib.suppress(ApufleetError):
            save(before)
        with contextlib.suppress(ApufleetError):
            service.put_back(earlier)
        raise
    _print_running(running, advice)
    print_line()
    print_text(
        f"It runs as the user service {service.NAME}, with {', '.join(variables)} as they are "
        "in this shell. `apufleet status` gives the verdict, and --uninstall removes the service."
    )
    if not service.lingers():
        print_text("To keep it running while you are logged out, and to start it at boot:")
        print_line("  loginctl enable-linger")


def _uninstall() -> None:
    if not service.unit_path().exists():
        print_text("The service is not installed.")
        return
    service.main_pid()
    service.uninstall()
    print_text(f"Removed the service. Its history and options stay in {up_files.directory()}.")
