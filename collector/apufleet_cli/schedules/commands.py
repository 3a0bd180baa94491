"""`apufleet schedules apply`, `list`, `add`, `pause`, `resume`, `run` and `remove`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from apufleet.errors import Conflict, InvalidInput, NotFound, unknown
from apufleet.format_options import format_options, refuse_report, verbose_for
from apufleet.job_options import job_options
from apufleet.options import DURATION, PAIR, Group, Parsed, UserPath, as_mapping
from apufleet.printing import json_form, words
from apufleet.printing.schedules import (
    outlook,
    print_changes,
    print_overview,
    print_schedules,
    print_warnings,
)
from apufleet.printing.terminal import Styled, print_line, print_text
from apufleet.requests import set_duration
from apufleet.v1.fleet_pb2 import SCHEDULE_ACTION_UPDATED
from apufleet.v1.job_pb2 import JobSpec
from apufleet.v1.schedule_pb2 import Schedule
from apufleet_cli.batches import for_each
from apufleet_cli.completion import check_names, schedule_names
from apufleet_cli.connection import json_option, with_client
from apufleet_cli.results import print_queued, verbose_option, wait_and_exit
from apufleet_cli.schedules.file import ScheduleFile

if TYPE_CHECKING:
    from apufleet import Client

_INT32 = 2**31
_DRY = "This was a dry run: nothing was changed."
_names = click.argument(
    "names", metavar="NAME...", nargs=-1, required=True, shell_complete=schedule_names
)
_dry_run = click.option("--dry-run", is_flag=True, help="Only say what would change.")


@click.group(cls=Group, default="list")
def schedules() -> None:
    """Run checks again and again, whenever hosts are idle."""


@schedules.command("list")
@click.argument("names", metavar="[NAME]...", nargs=-1, shell_complete=schedule_names)
@verbose_for("Show each schedule in full.")
@json_option
@with_client
def list_(client: "Client", names: Sequence[str], verbose: bool, as_json: bool) -> None:
    """List schedules, or show the named ones in full. Times are in their own time zones."""
    known = {each.name: each for each in client.schedules()}
    for name in names:
        if name not in known:
            raise NotFound(unknown("schedule", name, known))
    found = [known[name] for name in names or known]
    if as_json:
        click.echo(json_form.dumps(found))
    elif found and (names or verbose):
        print_schedules(found)
    elif found:
        print_overview(found)
        print_line()
        print_text(Styled("--verbose, or `apufleet schedules list NAME`, shows more.", "dim"))
    else:
        print_text("No schedules yet. Apply a file of them, or add one:")
        print_line("  apufleet schedules add nightly correctness --cron '0 2 * * *'")


@schedules.command()
@click.argument("file", type=UserPath(dir_okay=False))
@_dry_run
@click.option("--prune", is_flag=True, help="Also delete the schedules that are not in the file.")
@json_option
@with_client
def apply(client: "Client", file: Path, dry_run: bool, prune: bool, as_json: bool) -> None:
    """Create or replace the schedules of a TOML file: all of them or, if one is wrong, none."""
    declared = ScheduleFile(file)
    try:
        changes = client.apply_schedules(
            declared.schedules, prune=prune, dry_run=dry_run, unpause=declared.unpause
        )
    except InvalidInput as error:
        raise declared.placed(error) from None
    if as_json:
        click.echo(json_form.dumps(changes))
        return
    print_changes(changes)
    print_warnings(changes)
    if dry_run:
        print_text(_DRY)


@schedules.command()
@click.argument("name")
@click.argument("names", metavar="CHECK...", nargs=-1, required=True, shell_complete=check_names)
@click.option("--cron", metavar="LINE", help="Five fields, as in '0 2 * * *', or such as @daily.")
@click.option("--every", type=DURATION, help="A fixed interval, in place of --cron.")
@click.option("--on-stack-change", is_flag=True, help="Fire for a host when its stack changes.")
@click.option("--on-join", is_flag=True, help="Fire for a host when it first joins.")
@click.option(
    "--window",
    type=Parsed("WINDOW", str),
    multiple=True,
    help="When jobs may run, such as 'Mon-Fri 22:00-06:00'; by default, at any time.",
)
@click.option("--time-zone", metavar="ZONE", help="Such as Europe/Berlin; by default, UTC.")
@click.option("--label", type=PAIR, multiple=True, help="Only the hosts with all these labels.")
@click.option(
    "--priority",
    type=click.IntRange(-_INT32, _INT32 - 1),
    metavar="N",
    help="The highest goes first. Submitted jobs have 0.",
)
@click.option(
    "--max-hosts", type=click.IntRange(0, _INT32 - 1), metavar="N", help="How many may run at once."
)
@click.option("--deadline", type=DURATION, help="Expire this long after a tick, not at the next.")
@click.option("--max-age", type=DURATION, help="A host is stale once its last run is this old.")
@click.option("--required", is_flag=True, help="A host is untested until it has run on its build.")
@click.option("--learn-baselines", is_flag=True, help="Rerun benchmarks until each has a baseline.")
@click.option("--paused", is_flag=True, help="Make no jobs until it is resumed.")
@click.option("--replace", is_flag=True, help="Replace a schedule that has this name.")
@_dry_run
@job_options
@json_option
@with_client
def add(
    client: "Client",
    spec: JobSpec,
    window: Sequence[str],
    label: Sequence[tuple[str, str]],
    every: float | None,
    deadline: float | None,
    max_age: float | None,
    replace: bool,
    dry_run: bool,
    as_json: bool,
    **fields: Any,
) -> None:
    """Add one schedule.

    \b
    apufleet schedules add nightly correctness --cron '0 2 * * *' --time-zone Europe/Berlin
    apufleet schedules add upgrades quick --runtime all --on-stack-change --on-join
    """
    schedule = Schedule(spec=spec, windows=window, labels=as_mapping(label, "--label"), **fields)
    if every is not None:
        set_duration(schedule.every, every)
    if deadline is not None:
        set_duration(schedule.deadline, deadline)
    if max_age is not None:
        set_duration(schedule.max_age, max_age)
    (change,) = client.apply_schedules([schedule], dry_run=True)
    if change.action == SCHEDULE_ACTION_UPDATED and not replace:
        raise Conflict(
            f"schedule {schedule.name} exists, and differs in {', '.join(change.fields)}; "
            "to change it, add --replace"
        )
    if not dry_run:
        (change,) = client.apply_schedules([schedule])
    if as_json:
        click.echo(json_form.dumps(change.schedule))
        return
    print_schedules([change.schedule])
    print_warnings([change])
    if dry_run:
        print_text(_DRY)


@schedules.command()
@_names
@json_option
@with_client
def pause(client: "Client", names: Sequence[str], as_json: bool) -> None:
    """Make no more jobs, and start none that are waiting."""
    for_each(names, client.pause_schedule, lambda each: f"Paused {each.name}.", as_json=as_json)


@schedules.command()
@_names
@json_option
@with_client
def resume(client: "Client", names: Sequence[str], as_json: bool) -> None:
    """Go on after a pause. Missed ticks are not made up for."""
    for_each(
        names,
        client.resume_schedule,
        lambda each: f"Resumed {each.name}: {outlook(each)}.",
        as_json=as_json,
    )


@schedules.command()
@click.argument("name", shell_complete=schedule_names)
@click.option("--wait", is_flag=True, help="Show progress and results; exit by the verdict.")
@verbose_option
@format_options
@with_client
def run(client: "Client", name: str, wait: bool, verbose: bool, form: str | None) -> None:
    """Fire a schedule now. Its jobs wait for idleness, but not for a window."""
    if not wait:
        refuse_report(form, "add --wait")
    jobs = client.run_schedule(name)
    if not jobs:
        raise NotFound(f"schedule {name} selects no host, so there is nothing to run")
    if wait:
        print_line(f"Waiting for {words.counted(len(jobs), 'job')} of {name}.", err=True)
        wait_and_exit(client, jobs, form=form, verbose=verbose)
    print_queued(jobs, form)


@schedules.command()
@_names
@json_option
@with_client
def remove(client: "Client", names: Sequence[str], as_json: bool) -> None:
    """Delete schedules and cancel their unfinished jobs. Results are kept."""
    for_each(names, client.remove_schedule, lambda each: f"Removed {each.name}.", as_json=as_json)
