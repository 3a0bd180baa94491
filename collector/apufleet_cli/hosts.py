"""`apufleet hosts`."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import click

from apufleet.choices import split
from apufleet.format_options import verbose_for
from apufleet.names import is_pattern
from apufleet.options import Command, as_mapping
from apufleet.printing import json_form, words
from apufleet.printing.host_names import shortened
from apufleet.printing.terminal import (
    GAP,
    Cell,
    Styled,
    columns,
    cut,
    print_heading,
    print_line,
    print_table,
    print_text,
    width,
)
from apufleet.specs import TORCH
from apufleet.v1.health_pb2 import HEALTH_HEALTHY, HealthReason
from apufleet.v1.host_pb2 import Host
from apufleet_cli.completion import host_names
from apufleet_cli.connection import json_option, with_client
from apufleet_cli.filters import host_filter, label_filter, suggest_labels

if TYPE_CHECKING:
    from apufleet import Client

# The room that the last column keeps before names are shortened, and before a column is added.
_LEAST_WHY = 24
_AMPLE_WHY = 60
_LEAST_NAME = 20
# Less than this says nothing, and would fold.
_LEAST_CUT = 8

_Columns = dict[str, Callable[[Host], Cell]]


@click.command(cls=Command)
@click.argument("names", metavar="[NAME]...", nargs=-1, shell_complete=host_names)
@host_filter
@label_filter
@click.option(
    "--health", multiple=True, metavar="H", help="failing, untested, stale, degraded or healthy."
)
@verbose_for("Give every column, with nothing cut.")
@json_option
@with_client
def hosts(
    client: "Client",
    names: Sequence[str],
    host: str | None,
    label: Sequence[tuple[str, str]],
    health: Sequence[str],
    verbose: bool,
    as_json: bool,
) -> None:
    """List the hosts with their health, or show the named ones in full.

    A pattern such as 'halo-*' lists those that match.
    """
    labels, names = as_mapping(label, "--label"), split([*names, host] if host else names)
    patterns = any(map(is_pattern, names))
    if names and not (patterns or labels or health):
        found = list(map(client.host, names))
    else:
        found = list(client.hosts(labels, names=names, health=split(health)))
    if as_json:
        click.echo(json_form.dumps(found))
    elif not found and (names or health):
        print_text("No host matches.")
    elif not found:
        print_no_hosts(client, labels)
    elif names and (not patterns or len(found) == 1):
        for number, each in enumerate(found):
            if number:
                print_line()
            _print_host(each)
    elif verbose:
        _print_every_column(found)
    elif not print_hosts(found):
        print_line("Cut to fit. --verbose cuts nothing; `apufleet hosts NAME` shows all.", err=True)
    if not found:
        suggest_labels(client, labels)


def print_no_hosts(client: "Client", labels: Mapping[str, str]) -> None:
    if labels:
        print_text(f"No host has {words.pairs(labels)}.")
        return
    print_text("No hosts yet. `apufleet tokens create` prints a token, with which one joins:")
    print_line(f"  apufleet-agent serve --collector {client.address} --token-file FILE")


def print_hosts(found: Sequence[Host]) -> bool:
    """One line a host, with the columns that there is room for. Returns whether that was all."""
    table = _columns(found, _MAIN)
    whys = list(map(_why, found))
    wanted = _width("why", whys)
    room = columns() - sum(_width(title, cells) for title, cells in table.items())
    whole = True
    if room < min(wanted, _LEAST_WHY):
        lacking = min(wanted, _AMPLE_WHY) - room
        before = _width("host", table["host"])
        names = [host.name for host in found]
        short = shortened(names, max(before - len(GAP) - lacking, _LEAST_NAME))
        table["host"], whole = [short[name] for name in names], False
        room += before - _width("host", table["host"])
    for title, cells in _columns(found, _EXTRAS).items():
        if room - _width(title, cells) >= min(wanted, _AMPLE_WHY):
            table[title] = cells
            room -= _width(title, cells)
        elif _width(title, cells):
            whole = False
    if room >= _LEAST_CUT:
        table["why"] = [cut(why, room) for why in whys]
    print_table(zip(*table.values(), strict=True), list(table))
    return whole and max(map(width, whys)) <= room


def _print_every_column(found: Sequence[Host]) -> None:
    table = _columns(found, _MAIN | _EXTRAS | {"why": _why})
    print_table(zip(*table.values(), strict=True), list(table))


def _columns(found: Sequence[Host], cells: _Columns) -> dict[str, list[Cell]]:
    return {title: list(map(cell, found)) for title, cell in cells.items()}


def _width(title: str, cells: Sequence[Cell]) -> int:
    """Of a column with its gap. An empty one is not printed."""
    widest = max(map(width, cells))
    return max(widest, len(title)) + len(GAP) if widest else 0


def _why(host: Host) -> str:
    """The first reason for its health, and then why it takes no jobs."""
    notes = []
    if reasons := host.health_reasons:
        warning = "warning: " * (reasons[0].health == HEALTH_HEALTHY)
        more = f" (+{words.counted(len(reasons) - 1, 'reason')})" * (len(reasons) > 1)
        notes.append(warning + reasons[0].cause + more)
    notes.append(host.attention)
    notes += [
        # Where the first reason has named the runtime, that leaves room for the error.
        each.problem
        if reasons and (reasons[0].runtime, reasons[0].detail) == (each.name, each.problem)
        else f"runtime {each.name} cannot run jobs: {each.problem}"
        for each in host.runtimes
        if each.problem
    ]
    if host.online and host.state_reason:
        notes.append(words.host_state(host.state, host.state_reason).text)
    elif host.cordoned:
        notes.append("cordoned")
    return "; ".join(filter(None, notes))


def _print_host(host: Host) -> None:
    print_heading(Styled(host.name, "bold"), ": ", words.health(host.health), ", ", _presence(host))
    for reason in host.health_reasons:
        _print_reason(reason)
    if host.health_reasons:
        print_line()
    gpus = [
        " ".join(filter(None, [gpu.name, gpu.gfx_target, f"at {gpu.pci}"])) for gpu in host.gpus
    ]
    facts = {
        "state": words.host_state(host.state, host.state_reason).text if host.online else "",
        "cordoned": "its scheduled work is stopped" if host.cordoned else "",
        "attention": host.attention,
        "simulated": "the hardware is made up; jobs really run" if host.simulated else "",
        "labels": words.pairs(host.labels),
        "gpus": "\n".join(gpus) or "no AMD GPU",
        "agent": f"{host.agent_version}, from {host.address}",
        "metrics": host.metrics_address,
        "last seen": words.moment(host.last_seen_at),
        "running": host.running_job_id,
        "queued": words.counted(host.queued_jobs, "job") if host.queued_jobs else "",
    }
    print_table(([Styled(key, "dim"), text] for key, text in facts.items() if text), indent=2)
    for runtime in host.runtimes:
        print_line()
        print_heading(
            Styled(f"  runtime {runtime.name}", "bold"),
            f" on {runtime.device}" + ", on trial" * runtime.trial,
        )
        rows: list[list[Cell]] = [
            [Styled("provides", "dim"), runtime.provides or TORCH],
            [Styled("source", "dim"), runtime.source],
        ]
        if runtime.problem:
            rows.append([Styled("problem", "yellow"), runtime.problem])
        components = sorted(runtime.fingerprint.components.items())
        rows += [[Styled(key, "dim"), text] for key, text in components]
        print_table(rows, indent=4)


def _print_reason(reason: HealthReason) -> None:
    print_line()
    print_table([[severity := words.severity(reason), Styled(reason.cause, "bold")]], indent=2)
    indent = 2 + width(severity) + len(GAP)
    sources = [
        reason.job_id and f"job {reason.job_id}",
        reason.finding_id and f"finding {reason.finding_id}",
        words.age(reason.time) if reason.HasField("time") else "",
    ]
    for text in filter(None, [reason.detail, ", ".join(filter(None, sources))]):
        print_text(text, indent)
    if reason.command:
        print_line(" " * indent, Styled("$ ", "dim"), Styled(reason.command, "cyan"))


def _presence(host: Host) -> Styled:
    if host.online:
        return Styled("online", "green")
    return Styled(f"offline, seen {words.age(host.last_seen_at)}", "red")


def _state(host: Host) -> Styled:
    if not host.online:
        return Styled(f"offline {words.age(host.last_seen_at).removesuffix(' ago')}", "red")
    return Styled("needs attention", "red") if host.attention else words.host_state(host.state)


def _runtimes(host: Host) -> str:
    return " ".join(f"{runtime.name}({runtime.device})" for runtime in host.runtimes) or "none"


def _gpus(host: Host) -> Styled:
    names = ",".join(gpu.gfx_target or gpu.name or gpu.pci for gpu in host.gpus) or "none"
    return Styled(f"{names} (simulated)", "yellow") if host.simulated else Styled(names)


def _work(host: Host) -> str:
    counts = {"running": int(bool(host.running_job_id)), "queued": host.queued_jobs}
    return ", ".join(f"{count} {state}" for state, count in counts.items() if count)


_MAIN: _Columns = {
    "host": lambda host: host.name,
    "health": lambda host: words.health(host.health),
    "state": _state,
}
_EXTRAS: _Columns = {
    "jobs": _work,
    "gpu": _gpus,
    "labels": lambda host: words.pairs(host.labels),
    "runtimes": _runtimes,
}
