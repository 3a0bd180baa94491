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
from apufleet.printing.terminal import Styled, print_line, print_text
from apufleet.verdicts import exit_status
from apufleet_cli.connection import connect
from apufleet_cli.daemons import Daemons
from apufleet_cli.demo import story, torches
from apufleet_cli.demo.fleet import Fleet, start_fleet
from apufleet_cli.demo.planted import PACED_CASE
from apufleet_cli.demo.simulated_hosts import BROKEN, SLOWED

_NO_ROCM = (
    "This host has an AMD GPU, but this torch is not a ROCm build, so the GPU cannot be tested "
    "and this host's job ends as an error. Name a Python that has a ROCm torch: "
    "`make demo PYTHON=PATH` or `apufleet demo --python PATH`."
)


def _default_torch_env() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(cache, "apufleet", "torch")


def _llama_cpp_on_path() -> Path | None:
    server = shutil.which("llama-server")
    return Path(server).parent if server else None


@click.command(cls=Command)
@click.option("--python", type=ProgramPath(), help="A Python that has torch; by default, yours.")
@click.option(
    "--torch-env",
    type=UserPath(file_okay=False),
    default=_default_torch_env,
    help="Where to install torch if you have none: ~/.cache/apufleet/torch.",
)
@click.option(
    "--llama-cpp",
    type=UserPath(exists=True, file_okay=False),
    metavar="DIR",
    default=_llama_cpp_on_path,
    help="Also test the llama.cpp in this folder; by default, one on PATH.",
)
def demo(python: Path | None, torch_env: Path, llama_cpp: Path | None) -> None:
    """Start a small fleet here, and see apufleet find a bad update.

    One agent is this host. Two more read simulated Strix Halo hardware, and really run their jobs,
    on the CPU. An update then plants a fault in each of those. On a terminal the fleet stays up
    until Ctrl-C.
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
    also = f", and llama.cpp from {llama_cpp}" if llama_cpp else ""
    print_text(
        f"Starting a collector and three agents, with torch {torch.version} from {torch.python}"
        f"{also}. One agent is this host. {SLOWED} and {BROKEN} are simulated: their sensors and "
        "their pace are made up, and their checks really run, on this CPU."
    )
    with Daemons() as daemons:
        fleet = start_fleet(daemons, torch.python, llama_cpp)
        with connect(fleet.address, insecure=True) as client:
            jobs = story.show_healthy_fleet(client, fleet)
            if warning:
                print_text(warning)
            story.show_update(client, fleet)
            story.show_answer(client)
        if sys.stdout.isatty():
            _print_next_steps(fleet)
            _stay_up(fleet)
        else:
            print_text("On a terminal, the fleet stays up and serves its page until Ctrl-C.")
    # The planted faults do not count.
    sys.exit(exit_status(job.verdict for job in jobs))


def _print_next_steps(fleet: Fleet) -> None:
    print_line(Styled("See it on the page: ", "bold"), fleet.page)
    print_line(Styled("Or try, in another terminal:", "bold"))
    programs = Path(sys.executable).parent
    if shutil.which("apufleet") != str(programs / "apufleet") and (programs / "apufleet").exists():
        print_line(f'  export PATH={shlex.quote(str(programs))}:"$PATH"')
    print_line(f"  export APUFLEET_COLLECTOR={fleet.address} APUFLEET_INSECURE=1")
    print_line("  apufleet status")
    print_line(f"  apufleet history {PACED_CASE} --host {SLOWED}")
    print_line("  apufleet submit matmul --all --param sizes=256 --param dtypes=fp32 --now --wait")
    print_line()


def _stay_up(fleet: Fleet) -> None:
    try:
        print_text("The fleet stays up until you press Ctrl-C.")
        while True:
            time.sleep(1)
            fleet.require_running()
    except KeyboardInterrupt:
        print_line()
