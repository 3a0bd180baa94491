"""`apufleet-agent serve`."""

import asyncio
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import click

from apufleet import names
from apufleet.access_options import access_options, chosen_token
from apufleet.errors import InvalidInput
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
from apufleet.tokens import Secret, secrets_in
from apufleet_agent.commands import options
from apufleet_agent.config.runtimes import Flags, load_runtimes, parse_device, reread_runtimes


def _addresses(text: str) -> list[Address]:
    return [names.parse_address(each, names.COLLECTOR_PORT) for each in text.strip(",").split(",")]


@click.command(cls=Command)
@click.option(
    "--collector",
    type=Parsed("HOST:PORT", _addresses),
    multiple=True,
    help="Where to take jobs from; several fail over. With none, the agent only exports metrics.",
)
@access_options("A join token. It is needed only until the host has joined.")
@options.name
@click.option("--label", type=PAIR, multiple=True, help="A label by which to select this host.")
@click.option(
    "--listen",
    type=address_type(names.AGENT_METRICS_PORT, "ADDR:PORT"),
    default=f"0.0.0.0:{names.AGENT_METRICS_PORT}",
    show_default=True,
    help="Where to serve /metrics.",
)
@click.option("--no-metrics", is_flag=True, help="Listen on no port at all.")
@options.python
@options.llama_cpp
@options.ollama
@options.server
@click.option(
    "--name-by-kind",
    is_flag=True,
    help="Call these four runtimes torch, llama-cpp, ollama and server, and none of them default.",
)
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
@click.option(
    "--worker-priority",
    type=click.Choice(["low", "usual"]),
    default="low",
    show_default=True,
    help="For the CPU and I/O, in jobs without --now.",
)
@options.state_dir
@options.root
def serve(
    collector: Sequence[list[Address]],
    token: Secret | None,
    token_file: Path | None,
    ca: Path | None,
    insecure: bool,
    name: str,
    label: Sequence[tuple[str, str]],
    listen: Address,
    no_metrics: bool,
    python: Path | None,
    llama_cpp: Path | None,
    ollama: str | None,
    server: str | None,
    name_by_kind: bool,
    device: str | None,
    settle: float | None,
    worker_priority: str,
    state_dir: Path,
    root: Path,
) -> None:
    """Serve metrics, and run the jobs that a collector sends."""
    from apufleet_agent.config.installation import Installation
    from apufleet_agent.daemon.renames import present_name
    from apufleet_agent.daemon.serve import run
    from apufleet_agent.daemon.settings import Access, Settings
    from apufleet_agent.idleness.thresholds import load_thresholds
    from apufleet_agent.runtimes import privileges
    from apufleet_agent.service_probes.polling import load_services

    collectors = list(dict.fromkeys(address for group in collector for address in group))
    if no_metrics and not collectors:
        raise InvalidInput("with --no-metrics and no --collector, the agent has nothing to do")
    name, access = present_name(state_dir, name), Access(insecure=True)
    if insecure:
        for address in collectors:
            names.require_loopback(address)
    elif collectors:
        from apufleet.trust import read_roots

        # A host that has joined may have had its token file removed.
        spent = (
            token_file and not token_file.exists() and (state_dir / "credentials" / name).exists()
        )
        join_token = chosen_token(token, None if spent else token_file)
        access = Access(join_token=join_token, roots=read_roots(ca) if ca else None)
    names.check_labels(labels := as_mapping(label, "--label"))
    config, flags = config_file(), Flags(python, llama_cpp, device, ollama, server, name_by_kind)
    settings = Settings(
        name=name,
        labels=labels,
        collectors=collectors,
        access=access,
        listen=None if no_metrics else listen,
        state_dir=state_dir,
        root=root,
        runtimes=load_runtimes(config, flags),
        installation=Installation.load(config, state_dir),
        limits=load_thresholds(config, settle),
        services=load_services(config),
        reread_runtimes=lambda: reread_runtimes(config, flags),
        low_priority=worker_priority == "low",
    )
    if collectors:
        # A token that another option has overridden is a secret too.
        given = "\n".join([*sys.argv, *os.environ.values()])
        privileges.withhold(secrets_in(given))
    # Other users can enter the state directory, to hold the host, and should read nothing there.
    os.umask(0o077)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    asyncio.run(run(settings))
