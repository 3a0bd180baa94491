"""`apufleet hosts`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from apufleet.options import PAIR, Command, as_mapping
from apufleet.printing import json_form, words
from apufleet.printing.terminal import Cell, Styled, print_line, print_table, print_text
from apufleet.v1.host_pb2 import Host
from apufleet_cli.completion import host_names
from apufleet_cli.connection import json_option, with_client

if TYPE_CHECKING:
    from apufleet import Client


@click.command(cls=Command)
@click.argument("names", metavar="[NAME]...", nargs=-1, shell_complete=host_names)
@click.option("--label", type=PAIR, multiple=True, help="Only hosts that have all of these labels.")
@json_option
@with_client
def hosts(
    client: "Client", names: Sequence[str], label: Sequence[tuple[str, str]], as_json: bool
) -> None:
    """List the hosts, or show the named ones in full."""
    labels = as_mapping(label, "--label")
    found = list(map(client.host, names) if names else client.hosts(labels))
    found = [host for host in found if labels.items() <= dict(host.labels).items()]
    if as_json:
        click.echo(json_form.dumps(found))
    elif not found and labels:
        print_text(f"No host has {words.pairs(labels)}.")
    elif not found:
        print_text("No hosts yet. `apufleet tokens create` prints a token, with which one joins:")
        print_line(f"  apufleet-agent serve --collector {client.address} --token-file FILE")
    elif names:
        for number, host in enumerate(found):
            if number:
                print_line()
            _print_host(host)
    else:
        print_hosts(found)


def print_hosts(found: Sequence[Host]) -> None:
    rows: list[list[Cell]] = [
        [
            host.name,
            _status(host),
            _gpus(host),
            _work(host),
            " ".join(f"{runtime.name}({runtime.device})" for runtime in host.runtimes) or "none",
            words.pairs(host.labels),
            _state(host),
        ]
        for host in found
    ]
    print_table(rows, ["host", "status", "gpu", "jobs", "runtimes", "labels", "state"])
    problems = [(host, each) for host in found for each in host.runtimes if each.problem]
    needy = [host for host in found if host.attention]
    if problems or needy:
        print_line()
    for host in needy:
        print_text(Styled(f"{host.name} needs attention: {host.attention}", "red"))
    for host, runtime in problems:
        problem = f"{host.name}: runtime {runtime.name} cannot run jobs: {runtime.problem}"
        print_text(Styled(problem, "yellow"))


def _print_host(host: Host) -> None:
    print_line(Styled(host.name, "bold"), ": ", _status(host))
    gpus = [
        " ".join(filter(None, [gpu.name, gpu.gfx_target, f"at {gpu.pci}"])) for gpu in host.gpus
    ]
    facts = {
        "state": _state(host).text,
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
        print_line(Styled(f"  runtime {runtime.name}", "bold"), f" on {runtime.device}")
        rows: list[list[Cell]] = [[Styled("source", "dim"), runtime.source]]
        if runtime.problem:
            rows.append([Styled("problem", "yellow"), runtime.problem])
        components = sorted(runtime.fingerprint.components.items())
        rows += [[Styled(key, "dim"), text] for key, text in components]
        print_table(rows, indent=4)


def _status(host: Host) -> Styled:
    if host.online and host.attention:
        return Styled("needs attention", "red")
    if host.online:
        return Styled("online", "green")
    return Styled(f"offline, seen {words.age(host.last_seen_at)}", "red")


def _state(host: Host) -> Styled:
    if not host.online and not host.cordoned:
        return Styled("")
    return words.host_state(host.state, host.state_reason)


def _gpus(host: Host) -> Styled:
    names = ",".join(gpu.gfx_target or gpu.name or gpu.pci for gpu in host.gpus) or "none"
    return Styled(f"{names} (simulated)", "yellow") if host.simulated else Styled(names)


def _work(host: Host) -> str:
    counts = {"running": int(bool(host.running_job_id)), "queued": host.queued_jobs}
    return ", ".join(f"{count} {state}" for state, count in counts.items() if count)
