"""A real worker's priorities, as the kernel reports them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from apufleet_agent.runtimes.worker import _sources
from apufleet_checks import bootstrap
from tests.support.processes import stat
from tests.support.programs import program


@pytest.mark.parametrize("background", [True, False])
def test_only_the_working_half_of_a_background_worker_steps_back(background):
    greeting = {"modules": _sources(), "unset": [], "cache": "", "journal": ""}
    with subprocess.Popen(
        [sys.executable, "-c", Path(bootstrap.__file__).read_text()],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as parent:
        print(json.dumps({**greeting, "background": background}), file=parent.stdin, flush=True)
        assert any("started" in line for line in parent.stdout)
        pids = [int(name) for name in os.listdir("/proc") if name.isdecimal()]
        (child,) = [pid for pid in pids if (stat(pid) or "  ")[1] == str(parent.pid)]
        own = os.nice(0)
        assert os.getpriority(os.PRIO_PROCESS, parent.pid) == own
        assert os.getpriority(os.PRIO_PROCESS, child) == (19 if background else own)
        assert Path(f"/proc/{child}/oom_score_adj").read_text() == "1000\n"
        io_class = subprocess.check_output([program("ionice"), "-p", str(child)], text=True)
        assert (io_class == "idle\n") == background
