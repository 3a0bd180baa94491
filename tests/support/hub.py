"""Programs that use real models from Hugging Face's hub, run plainly and under `verify`."""

import json
import os
import subprocess
import sys

from tests.support import fleet
from tests.support.programs import ROOT, missing

PACKAGES = ROOT / ".tools/hub/site-packages"
PROGRAMS = ROOT / "tests/models/programs.py"


def _variables():
    if not PACKAGES.is_dir():
        missing("transformers is not installed; run `make models`")
    return {"PYTHONPATH": os.pathsep.join([str(PACKAGES), os.environ.get("PYTHONPATH", "")])}


def plainly(*arguments):
    """All that it printed."""
    command, env = [sys.executable, PROGRAMS, *arguments], os.environ | _variables()
    return subprocess.check_output(command, env=env, stderr=subprocess.STDOUT, text=True)


def verified(*arguments):
    """The job, and all that the program printed."""
    options = ["--python", sys.executable, "--device", "cpu", "--json", "--", PROGRAMS]
    done = fleet.run(
        "apufleet-agent", "verify", *options, *arguments, env=_variables(), timeout=1500
    )
    return json.loads(done.stdout), done.stderr
