"""`apufleet-agent survey`, through which `apufleet up` learns what there is to test here."""

import json
import os
import shutil
from pathlib import Path

import click

from apufleet.options import Command, Parsed, config_file
from apufleet_agent.commands import options
from apufleet_agent.config.runtimes import (
    KINDS_NAMES,
    Flags,
    has_torch,
    is_named,
    load_runtimes,
    parse_device,
)
from apufleet_checks.catalogue import LLAMA_CPP, TORCH


@click.command(cls=Command, hidden=True)
@options.python
@options.llama_cpp
@options.ollama
@options.server
@click.option("--device", type=Parsed("gpu|cpu", parse_device))
@options.root
def survey(
    python: Path | None,
    llama_cpp: Path | None,
    ollama: str | None,
    server: str | None,
    device: str | None,
    root: Path,
) -> None:
    """Check these options and the config as `serve` would, and print what is here as JSON."""
    from apufleet_agent.config.installation import Installation
    from apufleet_agent.doctor.servers import runtime_advice
    from apufleet_agent.idleness.thresholds import load_thresholds
    from apufleet_agent.runtimes.launchers import handed_on
    from apufleet_agent.service_probes.polling import load_services

    config, flags = config_file(), Flags(python, llama_cpp, device, ollama, server, by_kind=True)
    Installation.load(config, Path())
    load_thresholds(config, None)
    load_services(config)
    runtimes = load_runtimes(config, flags) if is_named(config, flags) else {}
    found = {}
    for runtime in load_runtimes(None, Flags(), search=True).values():
        if not _lack(runtime.provides, source := _absolute(runtime.source)):
            found[runtime.flag] = source
    plain = [each for name, each in runtimes.items() if name in KINDS_NAMES and each.is_plain]
    answer = {
        "kinds": [runtime.provides for runtime in runtimes.values()],
        "lacks": {each.flag: lack for each in plain if (lack := _lack(each.provides, each.source))},
        "found": found,
        "advice": runtime_advice(root, but=[runtime.url for runtime in runtimes.values()]),
        "variables": handed_on(),
    }
    click.echo(json.dumps(answer))


def _absolute(source: str) -> str:
    # Links are kept: a venv is found by its own.
    return os.path.abspath(shutil.which(source) or source)


def _lack(provides: str, source: str) -> str:
    if provides == TORCH and not has_torch(Path(source)):
        return f"{source} has no torch" if shutil.which(source) else f"{source} is not a program"
    if provides == LLAMA_CPP and not shutil.which("llama-server", path=source):
        return f"{source} has no llama-server"
    return ""
