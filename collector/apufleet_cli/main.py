"""The `apufleet` command."""

import atexit
import gc
import importlib
from collections.abc import Iterator, Mapping

import click

from apufleet.options import Program

# Each command's module, in the order of the manual.
_MODULES = {
    "up": "up.command",
    "status": "status",
    "hosts": "hosts",
    "checks": "checks",
    "submit": "submit",
    "jobs": "jobs",
    "show": "jobs",
    "watch": "jobs",
    "cancel": "jobs",
    "repro": "repro",
    "findings": "findings",
    "history": "history",
    "compare": "compare",
    "qualify": "qualify",
    "stacks": "stacks",
    "export": "export",
    "schedules": "schedules.commands",
    "cordon": "cordons",
    "uncordon": "cordons",
    "label": "labels",
    "quarantine": "quarantine",
    "events": "events",
    "known-issues": "known_issues",
    "notify": "notify",
    "tokens": "tokens",
    "readmit": "membership",
    "rename": "membership",
    "retire": "membership",
    "changes": "changes",
    "demo": "demo.command",
    "completion": "completion",
}


class _Commands(Mapping[str, click.Command]):
    """Imports a command when it is asked for, so that one does not wait for all the others."""

    def __getitem__(self, name: str) -> click.Command:
        module = importlib.import_module(f"apufleet_cli.{_MODULES[name]}")
        command: click.Command = getattr(module, name.replace("-", "_"))
        return command

    def __iter__(self) -> Iterator[str]:
        return iter(_MODULES)

    def __len__(self) -> int:
        return len(_MODULES)


@click.group(
    "apufleet",
    cls=Program,
    commands=_Commands(),
    epilog="Exit status: 0 pass or warn, 1 fail, 2 wrong usage, 3 could not test or connect.",
)
def main() -> None:
    """Run checks on a fleet of Strix Halo hosts, and read the results.

    Every option can also be set as APUFLEET_<OPTION>, or in a TOML file given by --config.
    """
    # Otherwise Python spends some 25 ms at exit looking for garbage among the modules.
    atexit.register(gc.freeze)
