"""The time and length of `apufleet demo`, with llama.cpp beside torch."""

import os
import sys
import time

from tests.support import fleet as commands
from tests.support.planted_llama import llama_folder


def run(fleet, report):
    env = {"PATH": f"{llama_folder()}:{os.environ['PATH']}", "COLUMNS": "80"}
    started = time.monotonic()
    done = commands.run("apufleet", "demo", "--python", sys.executable, env=env, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    report.add("until it has named both changes", time.monotonic() - started, "s", at_most=60)
    report.add("lines", len(done.stdout.splitlines()), at_most=60)
