"""The `apufleet` command."""

import click

from apufleet.options import Program
from apufleet_cli.changes import changes
from apufleet_cli.checks import checks
from apufleet_cli.compare import compare
from apufleet_cli.completion import completion
from apufleet_cli.cordons import cordon, uncordon
from apufleet_cli.demo.command import demo
from apufleet_cli.events import events
from apufleet_cli.export import export
from apufleet_cli.findings import findings
from apufleet_cli.history import history
from apufleet_cli.hosts import hosts
from apufleet_cli.jobs import cancel, jobs, show, watch
from apufleet_cli.known_issues import known_issues
from apufleet_cli.membership import readmit, retire
from apufleet_cli.quarantine import quarantine
from apufleet_cli.schedules.commands import schedules
from apufleet_cli.stacks import stacks
from apufleet_cli.status import status
from apufleet_cli.submit import submit
from apufleet_cli.tokens import tokens


@click.group(
    "apufleet",
    cls=Program,
    commands=[
        status,
        hosts,
        checks,
        submit,
        jobs,
        show,
        watch,
        cancel,
        findings,
        history,
        compare,
        stacks,
        export,
        schedules,
        cordon,
        uncordon,
        quarantine,
        events,
        known_issues,
        tokens,
        readmit,
        retire,
        changes,
        demo,
        completion,
    ],
    epilog="Exit status: 0 pass or warn, 1 fail, 2 wrong usage, 3 could not test or connect.",
)
def main() -> None:
    """Run checks on a fleet of Strix Halo hosts, and read the results.

    Every option can also be set as APUFLEET_<OPTION>, or in a TOML file given by --config.
    """
