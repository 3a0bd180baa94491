"""`--runtime all` with real workers: in `apufleet-agent run`, and through a collector."""

import json
import os
import re
import signal
import subprocess
import sys

from tests.support.fleet import run
from tests.support.light_runtime import LightPython
from tests.support.local_runs import run_locally
from tests.support.planted_llama import llama_folder
from tests.support.programs import BIN
from tests.support.waiting import wait_for


def two_torches(directory, fault):
    """A config in which the first runtime has a fault in `transfer`, and that runtime."""
    first = LightPython(directory / "a", f"before('randn', {fault}, lambda size, *_: size == 10)")
    second = LightPython(directory / "b")
    (config := directory / "agent.toml").write_text(
        f'[runtimes.a]\npython = "{first.path}"\n[runtimes.b]\npython = "{second.path}"\n'
    )
    return config, first


def test_the_worst_verdict_counts_and_stops_no_other_runtime(tmp_path):
    config, _ = two_torches(tmp_path, "lambda *_: 1 / 0")
    options = ("--config", config, "--runtime", "all", "--output", tmp_path / "out.json")
    status, jobs = run_locally(tmp_path, "transfer", *options, python=None)
    found = [(job["spec"]["runtime"], job["verdict"]) for job in jobs]
    assert (status, found) == (1, [("a", "VERDICT_FAIL"), ("b", "VERDICT_PASS")])
    assert json.loads((tmp_path / "out.json").read_text()) == jobs


def test_an_interrupt_cancels_the_runtimes_that_are_still_to_come(tmp_path):
    config, first = two_torches(tmp_path, "hang")
    options = ["--config", config, "--runtime", "all", "--device", "cpu", "--state-dir", tmp_path]
    command = [BIN / "apufleet-agent", "run", "transfer", "--json", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as agent:
        wait_for(first.reached, "the hang")
        agent.send_signal(signal.SIGINT)
        jobs = json.loads(agent.communicate(timeout=30)[0])
    assert agent.returncode == 3
    ended = [(job["state"], len(job.get("attempts", []))) for job in jobs]
    assert ended == [("JOB_STATE_CANCELLED", 1), ("JOB_STATE_CANCELLED", 0)]


def test_run_says_what_it_chose_and_what_else_it_found(tmp_path):
    folder = llama_folder()
    path = {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}
    (server := tmp_path / "proc/77").mkdir(parents=True)
    (server / "comm").write_text("ollama\n")
    (server / "cmdline").write_text("ollama\0serve\0")
    options = ("--case", "probe/settings", "--root", tmp_path, "--state-dir", tmp_path)
    done = run("apufleet-agent", "run", "probe", *options, env=path)
    assert done.stderr.splitlines()[:2] == [
        f"Testing torch in {sys.executable}.",
        f"There is also llama.cpp in {folder}: --runtime all tests both.",
    ]
    assert '  ollama = "http://127.0.0.1:11434"' in done.stderr.splitlines()


def test_one_submission_makes_a_host_with_torch_and_llama_cpp_healthy(tmp_path, fleet):
    folder = llama_folder()
    collector = fleet.collector()
    fleet.agent("h", collector, "--llama-cpp", folder, python=LightPython(tmp_path / "stack"))
    done = collector.cli("submit", "quick", "--all", "--runtime", "all", "--now", "--wait")
    assert done.returncode == 0, done.stdout
    assert re.findall(r"^\w{16} +(h\S*)", done.stdout, re.MULTILINE) == ["h:default", "h:llama-cpp"]
    assert collector.cli("status").returncode == 0
    assert re.search(r" h +llama-cpp +finished", collector.cli("jobs").stdout)
    shown = collector.cli("hosts", "h").stdout
    assert re.findall(r"provides +(\S+)", shown) == ["torch", "llama.cpp"]
    assert "needs torch or llama.cpp" in collector.cli("checks", "probe").stdout
