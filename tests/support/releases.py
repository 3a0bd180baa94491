"""An earlier release's code, to measure against."""

import os
import subprocess
import sys

from tests.support.programs import ROOT

FIRST = "703e7a4"


def first_release(directory):
    """Unpack 0.1.0's agent, and return an environment in which Python imports that one."""
    directory.mkdir()
    archive = subprocess.check_output(["git", "archive", FIRST, "agent", "proto"], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", directory], input=archive, check=True)
    subprocess.run([sys.executable, "-m", "compileall", "-q", directory], check=True)
    return {**os.environ, "PYTHONPATH": f"{directory / 'agent'}:{directory / 'proto'}"}
