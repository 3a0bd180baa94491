"""Scripts for planted faults, made by the real worker and run where torch is all that there is."""

import contextlib
import importlib.metadata
import runpy
import subprocess
import sys
import sysconfig
from pathlib import Path

from packaging.requirements import Requirement

from apufleet_checks.cases import Repro, Skip, Trial
from apufleet_checks.repro import of_case
from tests.support.programs import ROOT
from tests.support.trials import plan_for

# Torch warns that it has no numpy.
_QUIET = ("-W", "ignore")


def planted(name):
    """The code by which a PlantedPython has this fault of the table."""
    return (
        f"sys.path.append({str(ROOT)!r})\n"
        "from tests.support.fault_table import FAULTS\n"
        f"FAULTS[{name!r}][1]().__enter__()"
    )


def make(case_id, directory, seconds=20, stall_limit=30):
    """Return the trial that has made a script for a case, or the Skip. This process forks."""
    check, _, name = case_id.partition("/")
    asked = Repro(name, f"apufleet_checks.{check}", "cpu", str(directory), seconds)
    plan = plan_for(check, repro=asked, host_budget=4 << 30, stall_limit=stall_limit)
    trial = Trial(plan, case_id, None, lambda: None)
    try:
        of_case.cases(plan)[0].run(trial)
    except Skip as skip:
        return skip
    (directory / "repro.py").write_text(trial.details["script"])
    return trial


def status_here(script):
    """Run a script in this process, under whatever fault is planted."""
    with contextlib.redirect_stdout(None):
        try:
            runpy.run_path(str(script), run_name="__main__")
        except SystemExit as ending:
            return ending.code
    return 0


def torch_alone(directory):
    """Return a folder of links to torch and to what it requires."""
    directory.mkdir()
    packages, wanted = Path(sysconfig.get_path("purelib")), ["torch"]
    for name in wanted:
        found = importlib.metadata.distribution(name)
        for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
            if not (directory / top).exists():
                (directory / top).symlink_to(packages / top)
        needs = map(Requirement, found.requires or ())
        wanted += (it.name for it in needs if not it.marker and it.name not in wanted)
    return directory


def run_alone(script, packages, before="pass"):
    """Run a script with no site-packages but these, after the code `before`."""
    start = f"import runpy, sys; sys.path.append({str(packages)!r})\n{before}\n"
    start += f"runpy.run_path({str(script)!r}, run_name='__main__')"
    command = [sys.executable, "-I", "-S", *_QUIET, "-c", start]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, cwd=script.parent)
