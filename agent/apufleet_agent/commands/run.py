"""`apufleet-agent run`."""

import asyncio
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TextIO

import click

from apufleet.errors import InvalidInput
from apufleet.format_options import format_options
from apufleet.job_options import job_options
from apufleet.options import (
    Command,
    UserPath,
    config_file,
)
from apufleet.printing.terminal import Styled, print_line
from apufleet.v1.job_pb2 import JobSpec
from apufleet.verdicts import exit_status
from apufleet_agent.commands import options
from apufleet_agent.config.runtimes import Flags, RuntimeConfig, is_named, load_runtimes

_FORMATS = {".md": "markdown", ".xml": "junit"}


@click.command(cls=Command)
@click.argument("names", nargs=-1, metavar="[NAME]...")
@options.python
@options.llama_cpp
@options.ollama
@options.server
@job_options
@format_options
@click.option(
    "--output",
    type=UserPath(dir_okay=False),
    metavar="FILE",
    help="Also write the results here: in --format, or else .md, .xml (JUnit) or JSON.",
)
@click.option("--verbose", "-v", is_flag=True, help="Show every case and all details.")
@options.name
@options.state_dir
@options.root
def run(
    spec: JobSpec,
    python: Path | None,
    llama_cpp: Path | None,
    ollama: str | None,
    server: str | None,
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
    from apufleet.printing.reports import print_report, render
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
    # Found out now, not after the run; an earlier result there stays until the new one is ready.
    if output:
        _open(output, "a").close()
    problems: list[str] = []
    with ProgressView(planned, in_turn=True) as view:
        jobs = asyncio.run(run_in_turn(local, view.update, problems.append))
    # The form follows what was asked for, and not how many runtimes this host happens to have.
    results = jobs[0] if spec.runtime in ("", *chosen) else jobs
    try:
        if output:
            written = form or _FORMATS.get(output.suffix.lower(), "json")
            text = render(results, written, verbose=verbose)
            with _open(output, "w") as file:
                file.write(text)
    except OSError as error:
        raise InvalidInput(f"cannot write {output}: {error.strerror}") from None
    finally:
        print_report(results, form, verbose=verbose)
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


def _open(path: Path, mode: str) -> TextIO:
    try:
        return open(path, mode, encoding="utf-8")  # type: ignore[return-value]
    except OSError as error:
        raise InvalidInput(f"cannot write {path}: {error.strerror}") from None
