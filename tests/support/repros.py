"""Planting faults under scripts, and running those where torch is all that there is."""

import contextlib
import importlib.metadata
import os
import runpy
import subprocess
import sys
import sysconfig
from pathlib import Path

from packaging.requirements import Requirement

from tests.support.programs import ROOT, free_port

# Torch warns that it has no numpy.
_QUIET = ("-W", "ignore")


def planted(name):
    """The code by which a PlantedPython has this fault of the table."""
    return (
        f"sys.path.append({str(ROOT)!r})\n"
        "from tests.support.fault_table import FAULTS\n"
        f"FAULTS[{name!r}][1]().__enter__()"
    )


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


def run_shell(script, folder):
    """Run a script for llama.cpp on the build in this folder."""
    env = {**os.environ, "LLAMA_SERVER": str(folder / "llama-server"), "PORT": str(free_port())}
    return subprocess.run(["sh", script], env=env, capture_output=True, text=True, timeout=120)
