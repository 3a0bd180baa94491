"""`apufleet-agent survey`, through which `apufleet up` learns what there is to test here."""

import contextlib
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
    from apufleet_agent.doctor.hazards import known_to_hang
    from apufleet_agent.doctor.servers import runtime_options
    from apufleet_agent.idleness.thresholds import load_thresholds
    from apufleet_agent.runtimes.fingerprints import host_components
    from apufleet_agent.runtimes.launchers import handed_on
    from apufleet_agent.service_probes.polling import load_services
    from apufleet_agent.telemetry.sampler import Sampler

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
        "advice": [
            *runtime_options(root, but=[runtime.url for runtime in runtimes.values()]),
            *_if_blind(root),
        ],
        "hangs": known_to_hang(Sampler(root), host_components(root)),
        "variables": handed_on(),
    }
    click.echo(json.dumps(answer))


def _if_blind(root: Path) -> list[str]:
    """Most distributions close the kernel's log to all but root."""
    from apufleet_agent.telemetry.files import read_text
    from apufleet_agent.telemetry.gpus import has_gpu
    from apufleet_agent.telemetry.kernel_log import KernelLog

    with contextlib.closing(KernelLog(root)) as log:
        if not has_gpu(root) or log.read():
            return []
    if read_text(root / "proc/sys/kernel/dmesg_restrict") != "1":
        return [f"GPU resets will not be seen: {log.problem}."]
    return [
        "GPU resets will not be seen, since only root may read the kernel's log. To open it to "
        "every user of this machine, until the next boot:",
        "  sudo sysctl kernel.dmesg_restrict=0",
    ]


def _absolute(source: str) -> str:
    # Links are kept: a venv is found by its own.
    return os.path.abspath(shutil.which(source) or source)


def _lack(provides: str, source: str) -> str:
    if provides == TORCH and not has_torch(Path(source)):
        return f"{source} has no torch" if shutil.which(source) else f"{source} is not a program"
    if provides == LLAMA_CPP and not shutil.which("llama-server", path=source):
        return f"{source} has no llama-server"
    return ""
