"""`apufleet-agent run`."""

import asyncio
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import click

from apufleet.format_options import format_options
from apufleet.job_options import allow_reset, job_options
from apufleet.options import (
    Command,
    config_file,
)
from apufleet.printing.terminal import Styled, print_line
from apufleet.v1.job_pb2 import FollowUp, Job, JobSpec
from apufleet.verdicts import exit_status
from apufleet_agent.commands import following, options, results
from apufleet_agent.config.runtimes import Flags, RuntimeConfig, is_named, load_runtimes


@click.command(cls=Command)
@click.argument("names", nargs=-1, metavar="[NAME]...")
@options.python
@options.llama_cpp
@options.ollama
@options.server
@job_options
@following.workarounds
@following.repro
@allow_reset
@format_options
@results.output
@results.verbose
@options.name
@options.state_dir
@options.root
def run(
    spec: JobSpec,
    python: Path | None,
    llama_cpp: Path | None,
    ollama: str | None,
    server: str | None,
    workarounds: bool,
    repro: Path | None,
    allow_reset: bool,
    form: str | None,
    output: Path | None,
    verbose: bool,
    name: str,
    state_dir: Path,
    root: Path,
) -> None:
    """Run checks or suites here, with no daemon: by default, correctness and benchmark.

    The results are kept, for `health` and so that the next run can say what has changed.

    Exits with 0 for pass or warn, 1 for fail, 2 for wrong usage and 3 if it could not test.
    With --runtime all, the runtimes take turns, and the worst verdict counts.
    """
    from apufleet.printing.progress import ProgressView
    from apufleet_agent.doctor.servers import runtime_advice
    from apufleet_agent.jobs.local import jobs_for, run_in_turn

    spec.checks[:] = spec.checks[:] or ["correctness", "benchmark"]
    config, flags = config_file(), Flags(python, llama_cpp, ollama=ollama, server=server)
    runtimes = load_runtimes(config, flags, search=True)
    local = jobs_for(spec, name, runtimes, root, state_dir, config)
    planned = [each.job for each in local]
    chosen = [job.spec.runtime for job in planned]
    if not is_named(config, flags):
        _say_choice(runtimes, chosen, suggest=not spec.runtime)
        for line in runtime_advice(root):
            print_line(line, err=True)
    results.check_writable(output, repro)
    problems: list[str] = []
    with ProgressView(planned, in_turn=True) as view:
        jobs = asyncio.run(run_in_turn(local, view.update, problems.append))
    # The form follows what was asked for, and not how many runtimes this host happens to have.
    shown = jobs[0] if spec.runtime in ("", *chosen) else jobs
    kinds = [FollowUp.KIND_WORKAROUNDS] * workarounds + [FollowUp.KIND_REPRO] * bool(repro)

    def run_alone(spec: JobSpec) -> Job:
        alone = jobs_for(spec, name, runtimes, root, state_dir, config)
        return asyncio.run(run_in_turn(alone, lambda _: None, problems.append))[0]

    try:
        following.follow(jobs, kinds, run_alone, repro, allow_reset)
    finally:
        results.show(shown, form, output, repro, verbose=verbose)
        for problem in dict.fromkeys(problems):
            print_line(Styled(problem, "yellow"), err=True)
    sys.exit(exit_status(job.verdict for job in jobs))


def _say_choice(found: Mapping[str, RuntimeConfig], chosen: Sequence[str], suggest: bool) -> None:
    described = {
        name: f"{each.provides} in {shutil.which(each.source) or each.source}"
        for name, each in found.items()
    }
    print_line(f"Testing {' and '.join(described.pop(name) for name in chosen)}.", err=True)
    if described and suggest:
        others = " and ".join(described.values())
        print_line(f"There is also {others}: --runtime all tests both.", err=True)
