"""`apufleet-agent doctor`."""

import asyncio
import secrets
import sys
import tempfile
from pathlib import Path

import click

from apufleet.errors import InvalidInput, unknown
from apufleet.format_options import verbose_for
from apufleet.options import DURATION, Command, Parsed, config_file
from apufleet.specs import EVERY_RUNTIME
from apufleet.verdicts import exit_status
from apufleet_agent.commands import options
from apufleet_agent.config.runtimes import Flags, is_named, load_runtimes, parse_device


@click.command(cls=Command)
@options.python
@options.llama_cpp
@options.ollama
@options.server
@click.option("--runtime", metavar="NAME", help="Only this runtime of the config; by default, all.")
@click.option(
    "--device",
    type=Parsed("gpu|cpu", parse_device),
    help="For runtimes that name none; by default, the GPU if there is one.",
)
@click.option(
    "--timeout",
    type=DURATION,
    default="1m",
    help="For each runtime; half of it without progress is a hang: 1m.",
)
@verbose_for("Tell a problem again for each runtime that has it.")
@options.as_json
@options.agents_state_dir
@options.root
def doctor(
    python: Path | None,
    llama_cpp: Path | None,
    ollama: str | None,
    server: str | None,
    runtime: str | None,
    device: str | None,
    timeout: float,
    verbose: bool,
    as_json: bool,
    state_dir: Path,
    root: Path,
) -> None:
    """Say what is wrong with this host and its runtimes, and how to fix it.

    Exits with 0 for no problems or only warnings, 1 for a failure, 2 for wrong usage and 3 if it
    could not examine.
    """
    from apufleet.printing.json_form import dumps
    from apufleet_agent.doctor.printing import print_diagnosis
    from apufleet_agent.doctor.servers import advice, runtime_advice
    from apufleet_agent.health.gathering import gather
    from apufleet_agent.jobs.diagnosis import diagnose
    from apufleet_agent.runtimes.runtime import Runtime
    from apufleet_agent.service_probes.config import load_probes
    from apufleet_agent.telemetry.model_servers import find_servers
    from apufleet_agent.telemetry.sampler import Sampler

    config_tables = config_file()
    flags = Flags(python, llama_cpp, device, ollama, server)
    configs = load_runtimes(config_tables, flags, search=True)
    probes = load_probes(*config_tables, tokens=False) if config_tables else []
    if runtime in EVERY_RUNTIME and runtime not in configs:
        runtime = None
    if runtime and runtime not in configs:
        raise InvalidInput(unknown("runtime", runtime, configs))
    # A container may leave files there that are not ours to remove.
    with tempfile.TemporaryDirectory(prefix="apufleet-", ignore_cleanup_errors=True) as caches:
        runtimes = [
            Runtime(name, config, root, Path(caches), secrets.token_hex(8))
            for name, config in configs.items()
            if name == (runtime or name)
        ]
        declared = config_tables[1].get("runtimes", {}) if config_tables else {}
        guessed = not is_named(config_tables, flags)
        evidence = gather(state_dir, root)
        diagnosis = asyncio.run(
            diagnose(Sampler(root), runtimes, timeout, evidence, declared, guessed)
        )
    on_servers = [*advice(find_servers(root), probes), *(runtime_advice(root) if guessed else ())]
    if as_json:
        diagnosis.host.summary.extend(on_servers)
        click.echo(dumps(diagnosis))
    else:
        print_diagnosis(diagnosis, on_servers, verbose=verbose)
    sys.exit(exit_status([diagnosis.verdict]))
