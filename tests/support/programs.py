"""Outside programs that some tests need."""

import os
import shutil
import socket
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(sys.executable).parent


def missing(reason):
    """Skip the test, or fail it where everything is meant to be installed."""
    if os.environ.get("TESTS_REQUIRE_PROGRAMS"):
        pytest.fail(reason)
    pytest.skip(reason)


def program(name, *also_in):
    """The path of a program from PATH, .tools/bin or the given directories."""
    places = [os.environ["PATH"], ROOT / ".tools/bin", *also_in]
    return shutil.which(name, path=os.pathsep.join(map(str, places))) or missing(
        f"{name} is not installed"
    )


def conda_torch(version):
    """The interpreter that scripts/install_conda_torch.sh makes."""
    python = ROOT / f".tools/torch-{version}/bin/python"
    return python if python.exists() else missing(f"run scripts/install_conda_torch.sh {version}")


def real_program(group, path):
    """A file below .tools that scripts/install_real_programs.sh puts there."""
    found = ROOT / ".tools" / path
    return found if found.exists() else missing(f"run scripts/install_real_programs.sh {group}")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
