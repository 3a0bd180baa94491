"""What `apufleet demo` runs and says."""

import os
import shlex
import shutil
import signal
import sys
import time
from pathlib import Path

import click

from apufleet.options import Command, ProgramPath, UserPath
from apufleet.printing.jobs import print_job
from apufleet.printing.progress import ProgressView
from apufleet.printing.several_jobs import print_failures, print_summary
from apufleet.printing.terminal import Styled, print_line, print_table, print_text
from apufleet.v1.job_pb2 import Job
from apufleet.verdicts import exit_status
from apufleet_cli.connection import connect
from apufleet_cli.daemons import Daemons
from apufleet_cli.demo import torches
from apufleet_cli.demo.fleet import Fleet, start_fleet
from apufleet_cli.demo.giving_way import show_giving_way
from apufleet_cli.hosts import print_hosts

_NO_ROCM = (
    "This host has an AMD GPU, but this torch is not a ROCm build, so the GPU cannot be tested "
    "and this host's job ends as an error. Name a Python that has a ROCm torch: "
    "`make demo PYTHON=PATH` or `apufleet demo --python PATH`."
)


def _default_torch_env() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(cache, "apufleet", "torch")


@click.command(cls=Command)
@click.option("--python", type=ProgramPath(), help="A Python that has torch; by default, yours.")
@click.option(
    "--torch-env",
    type=UserPath(file_okay=False),
    default=_default_torch_env,
    help="Where to install torch if you have none: ~/.cache/apufleet/torch.",
)
def demo(python: Path | None, torch_env: Path) -> None:
    """Start a small fleet here, and run real checks on it.

    One agent is this host. Two more read simulated Strix Halo hardware, and really run their jobs,
    on the CPU. One of them also runs a scheduled check, and gives way to a made-up user. On a
    terminal the fleet stays up until Ctrl-C.
    """
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    has_gpu = torches.has_amd_gpu()
    if python:
        torch = torches.look(str(python))
    else:
        found = torches.find(torches.candidates(torch_env), prefer_rocm=has_gpu)
        torch = found or torches.install(torch_env)
    warning = Styled(_NO_ROCM, "yellow") if has_gpu and not torch.is_rocm else None
    print_text(
        f"Starting a collector and three agents, with torch {torch.version} from {torch.python}"
    )
    if warning:
        print_text(warning)
    with Daemons() as daemons:
        fleet = start_fleet(daemons, torch.python)
        jobs = _run_checks(fleet)
        with connect(fleet.address, insecure=True) as client:
            jobs.append(show_giving_way(client, fleet))
        if warning:
            print_text(warning)
        _print_next_steps(fleet)
        if sys.stdout.isatty():
            _stay_up(fleet)
        else:
            print_text("Stopping now. On a terminal, the fleet stays up until Ctrl-C.")
    sys.exit(exit_status(job.verdict for job in jobs))


def _run_checks(fleet: Fleet) -> list[Job]:
    with connect(fleet.address, insecure=True) as client:
        hosts = list(client.hosts())
        print_line()
        print_hosts(hosts)
        print_line()
        print_text("The simulated hosts' sensors are made up. Their jobs really run, on this CPU.")
        print_text("Running the suite `quick` on every host, busy or not, as `submit --now` does.")
        pending = client.submit("quick", all=True, now=True)
        with ProgressView() as view:
            while True:
                try:
                    jobs = client.wait(pending, on_update=view.update, timeout=5)
                    break
                except TimeoutError:
                    # The job of an agent that has died would wait for ever.
                    fleet.require_running()
    simulated = {host.name for host in hosts if host.simulated}
    print_line()
    for job in jobs:
        if job.host not in simulated:
            print_job(job)
            print_line()
    print_failures([job for job in jobs if job.host in simulated])
    print_summary(jobs)
    return jobs


def _print_next_steps(fleet: Fleet) -> None:
    print_line()
    print_line(Styled("Open", "bold"))
    print_table(fleet.metrics.items(), indent=2)
    print_line()
    print_line(Styled("Try, in another terminal", "bold"))
    programs = Path(sys.executable).parent
    if shutil.which("apufleet") != str(programs / "apufleet") and (programs / "apufleet").exists():
        print_line(f'  export PATH={shlex.quote(str(programs))}:"$PATH"')
    print_line(f"  export APUFLEET_COLLECTOR={fleet.address} APUFLEET_INSECURE=1")
    print_line("  apufleet status")
    print_line("  apufleet hosts")
    print_line("  apufleet checks")
    print_line("  apufleet submit matmul --host sim-halo-1 --param sizes=256,512 --now --wait")
    print_line("  apufleet jobs")
    print_line("  apufleet schedules")
    print_line()


def _stay_up(fleet: Fleet) -> None:
    try:
        print_text("The fleet stays up until you press Ctrl-C.")
        while True:
            time.sleep(1)
            fleet.require_running()
    except KeyboardInterrupt:
        print_line()
