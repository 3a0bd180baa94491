"""`apufleet-agent verify`."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

import click

from apufleet.errors import InvalidInput
from apufleet.format_options import format_options
from apufleet.job_options import allow_reset
from apufleet.options import Command, Parsed
from apufleet.quantities import parse_size
from apufleet.verdicts import exit_status
from apufleet_agent.commands import following, options, results
from apufleet_agent.config.runtimes import Flags, load_runtimes


@click.command(cls=Command, context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, metavar="-- SCRIPT [ARGS]...")
@options.python
@click.option(
    "--device",
    type=click.Choice(["gpu", "cpu"], case_sensitive=False),
    help="Whose calls to judge: by default the GPU's, if the host has one.",
)
@click.option(
    "--memory",
    type=Parsed("SIZE", parse_size),
    help="The most that judging one call may take: by default, a quarter of what is free.",
)
@following.repro
@allow_reset
@format_options
@results.output
@results.verbose
@options.name
@options.root
def verify(
    command: Sequence[str],
    python: Path | None,
    device: str | None,
    memory: int | None,
    repro: Path | None,
    allow_reset: bool,
    form: str | None,
    output: Path | None,
    verbose: bool,
    name: str,
    root: Path,
) -> None:
    """Run your own torch program, and check each distinct call that it makes against float64.

    The program runs as it is, with your variables. Give a script, or -m and a module.

    Exits with 0 for pass or warn, 1 for fail, 2 for wrong usage and 3 if it could not test.
    """
    from apufleet_agent.jobs import host_info, verification
    from apufleet_agent.telemetry.gpus import has_gpu
    from apufleet_agent.telemetry.sampler import Sampler

    if not (os.path.isfile(command[0]) or (command[0] == "-m" and command[1:])):
        raise InvalidInput(f"there is no script {command[0]!r}; give a file, or -m and a module")
    [runtime] = load_runtimes(None, Flags(python)).values()
    free = host_info.memory_budget(Sampler(root))["host_budget"]
    results.check_writable(output, repro)
    job = verification.verify(
        runtime.python,
        command,
        device or ("gpu" if has_gpu(root) else "cpu"),
        # The program has yet to take its own share.
        memory or (free and free // 4),
        root,
        quiet=form not in (None, "table"),
        repro=repro,
        allow_reset=allow_reset,
    )
    job.host = name
    results.show(job, form, output, repro, verbose=verbose)
    sys.exit(exit_status([job.verdict]))
