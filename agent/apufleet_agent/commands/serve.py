"""`apufleet-agent serve`."""

import asyncio
import logging
import os
from collections.abc import Sequence
from pathlib import Path

import click

from apufleet import names
from apufleet.names import Address
from apufleet.options import (
    DURATION,
    PAIR,
    Command,
    Parsed,
    address_type,
    as_mapping,
    config_file,
)
from apufleet_agent.commands import options
from apufleet_agent.config import load_runtimes, parse_device, reread_runtimes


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
@click.option(
    "--settle",
    type=DURATION,
    help="How long the host must be quiet before it counts as idle: 2m.",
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
    settle: float | None,
    state_dir: Path,
    root: Path,
) -> None:
    """Serve metrics, and run the jobs that a collector sends."""
    from apufleet_agent import daemon
    from apufleet_agent.idleness.thresholds import load_thresholds
    from apufleet_agent.installation import Installation
    from apufleet_agent.services import load_services
    from apufleet_agent.settings import Settings

    if collector:
        names.require_insecure_loopback(collector, insecure)
    names.check_labels(labels := as_mapping(label, "--label"))
    config = config_file()
    settings = Settings(
        name=name,
        labels=labels,
        collector=collector,
        listen=listen,
        state_dir=state_dir,
        root=root,
        runtimes=load_runtimes(config, python, device),
        installation=Installation.load(config, state_dir),
        limits=load_thresholds(config, settle),
        services=load_services(config),
        reread_runtimes=lambda: reread_runtimes(config, python, device),
    )
    # Other users can enter the state directory, to hold the host, and should read nothing there.
    os.umask(0o077)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    asyncio.run(daemon.serve(settings))
