"""The `apufleet-agent` command."""

import asyncio
import logging
import socket
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

import click

from apufleet import names
from apufleet.errors import InvalidInput
from apufleet.job_options import job_options
from apufleet.names import Address
from apufleet.options import (
    PAIR,
    Parsed,
    Program,
    ProgramPath,
    UserPath,
    address_type,
    as_mapping,
    config_file,
    default_state_dir,
)
from apufleet.v1.job_pb2 import JobSpec
from apufleet.verdicts import exit_status
from apufleet_agent.config import load_runtimes, parse_device

_name = click.option(
    "--name",
    type=Parsed("NAME", lambda text: names.check_name("host", text)),
    default=socket.gethostname,
    help="This host's name in the fleet; by default, its host name.",
)
_python = click.option(
    "--python",
    type=ProgramPath(),
    help="An interpreter, or a virtual environment, that has your torch.",
)
_root = click.option(
    "--root",
    type=UserPath(exists=True, file_okay=False),
    default="/",
    metavar="DIR",
    help="Read DIR/sys and DIR/proc in place of /sys and /proc.",
)
_state_dir = click.option(
    "--state-dir",
    type=UserPath(file_okay=False),
    default=lambda: default_state_dir("agent"),
    metavar="DIR",
    help="For spooled results and kernel caches: ~/.local/state/apufleet/agent.",
)


@click.group("apufleet-agent", cls=Program, tables=["runtimes"])
def main() -> None:
    """Export this host's GPU telemetry, and check its GPU stack."""


@main.command()
@click.option(
    "--collector",
    type=address_type(names.COLLECTOR_PORT),
    help="The collector to take jobs from. Without one, the agent only exports metrics.",
)
@click.option("--insecure", is_flag=True, help="No TLS and no tokens; for loopback only.")
@_name
@click.option("--label", type=PAIR, multiple=True, help="A label by which to select this host.")
@click.option(
    "--listen",
    type=address_type(names.AGENT_METRICS_PORT, "ADDR:PORT"),
    default=f"0.0.0.0:{names.AGENT_METRICS_PORT}",
    show_default=True,
    help="Where to serve /metrics.",
)
@_python
@click.option(
    "--device",
    type=Parsed("gpu|cpu", parse_device),
    help="For jobs that name none; by default, the GPU if there is one.",
)
@_state_dir
@_root
def serve(
    collector: Address | None,
    insecure: bool,
    name: str,
    label: Sequence[tuple[str, str]],
    listen: Address,
    python: Path | None,
    device: str | None,
    state_dir: Path,
    root: Path,
) -> None:
    """Serve metrics, and run the jobs that a collector sends."""
    from apufleet_agent import daemon

    if collector:
        names.require_insecure_loopback(collector, insecure)
    names.check_labels(labels := as_mapping(label, "--label"))
    runtimes = load_runtimes(config_file(), python, device)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    settings = daemon.Settings(name, labels, collector, listen, state_dir, root, runtimes)
    asyncio.run(daemon.serve(settings))


@main.command()
@click.argument("names", nargs=-1, metavar="[NAME]...")
@_python
@job_options
@click.option("--json", "as_json", is_flag=True, help="Print the job as JSON.")
@click.option(
    "--output",
    type=UserPath(dir_okay=False),
    metavar="FILE",
    help="Also write the job to this file, as JSON.",
)
@click.option("--verbose", "-v", is_flag=True, help="Show every case and all details.")
@_name
@_state_dir
@_root
def run(
    spec: JobSpec,
    python: Path | None,
    as_json: bool,
    output: Path | None,
    verbose: bool,
    name: str,
    state_dir: Path,
    root: Path,
) -> None:
    """Run checks or suites here, with no daemon: by default, correctness and benchmark.

    Exits with 0 for pass or warn, 1 for fail, 2 for wrong usage and 3 if it could not test.
    """
    from apufleet.printing.jobs import print_job
    from apufleet.printing.json_form import dumps
    from apufleet.printing.progress import ProgressView
    from apufleet_agent.local import LocalJob

    spec.checks[:] = spec.checks[:] or ["correctness", "benchmark"]
    local = LocalJob(spec, name, load_runtimes(config_file(), python, None), root, state_dir)
    # Found out now, not after the run; an earlier result there stays until the new one is ready.
    if output:
        _open(output, "a").close()
    with ProgressView() as view:
        job = asyncio.run(local.run(view.update))
    try:
        if output:
            with _open(output, "w") as file:
                print(dumps(job), file=file)
    except OSError as error:
        raise InvalidInput(f"cannot write {output}: {error.strerror}") from None
    finally:
        if as_json:
            click.echo(dumps(job))
        else:
            print_job(job, verbose=verbose)
    sys.exit(exit_status([job.verdict]))


def _open(path: Path, mode: str) -> TextIO:
    try:
        return open(path, mode, encoding="utf-8")  # type: ignore[return-value]
    except OSError as error:
        raise InvalidInput(f"cannot write {path}: {error.strerror}") from None
