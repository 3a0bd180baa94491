"""`apufleet-agent serve`."""

import asyncio
import logging
from collections.abc import Sequence
from pathlib import Path

import click

from apufleet import names
from apufleet.names import Address
from apufleet.options import (
    PAIR,
    Command,
    Parsed,
    address_type,
    as_mapping,
    config_file,
)
from apufleet_agent.commands import options
from apufleet_agent.config import load_runtimes, parse_device


@click.command(cls=Command)
@click.option(
    "--collector",
    type=address_type(names.COLLECTOR_PORT),
    help="The collector to take jobs from. Without one, the agent only exports metrics.",
)
@click.option("--insecure", is_flag=True, help="No TLS and no tokens; for loopback only.")
@options.name
@click.option("--label", type=PAIR, multiple=True, help="A label by which to select this host.")
@click.option(
    "--listen",
    type=address_type(names.AGENT_METRICS_PORT, "ADDR:PORT"),
    default=f"0.0.0.0:{names.AGENT_METRICS_PORT}",
    show_default=True,
    help="Where to serve /metrics.",
)
@options.python
@click.option(
    "--device",
    type=Parsed("gpu|cpu", parse_device),
    help="For jobs that name none; by default, the GPU if there is one.",
)
@options.state_dir
@options.root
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
    from apufleet_agent.installation import Installation

    if collector:
        names.require_insecure_loopback(collector, insecure)
    names.check_labels(labels := as_mapping(label, "--label"))
    runtimes = load_runtimes(config_file(), python, device)
    installation = Installation.load(config_file(), state_dir)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    settings = daemon.Settings(
        name, labels, collector, listen, state_dir, root, runtimes, installation
    )
    asyncio.run(daemon.serve(settings))
