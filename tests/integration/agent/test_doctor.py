"""`apufleet-agent doctor`, and its findings in a probe, with real workers."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

import pytest

from apufleet_agent.simulation import SimulatedHost
from apufleet_checks import access
from tests.support.fleet import run
from tests.support.light_runtime import LightPython
from tests.support.local_runs import cases_of, run_locally, verdicts_of
from tests.support.planted import PlantedPython
from tests.support.processes import is_running

ROCM = "torch.version.hip, torch.__version__ = '7.1.0', '2.9.1+rocm7.1'\n"
AS_ROOT = os.geteuid() == 0
# Without these two capabilities, root is held to the modes like anyone else.
UNPRIVILEGED = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] * AS_ROOT
NOBODY = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]


@pytest.fixture
def host(tmp_path):
    return SimulatedHost(tmp_path / "root")


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    venv.create(directory := tmp_path_factory.mktemp("bare"))
    return directory


def doctor(root, *arguments, env=None):
    done = run("apufleet-agent", "doctor", "--json", "--root", root, *arguments, env=env)
    assert "Traceback" not in done.stderr, done.stderr
    diagnosis = json.loads(done.stdout)
    parts = [diagnosis["host"], *diagnosis["runtimes"]]
    return done.returncode, {f["id"]: f for part in parts for f in part["findings"]}, diagnosis


def test_it_explains_a_host_in_plain_words(host):
    host.gpu.write("fw_version/mes_fw_version", "0x00000083")
    env = {"PYTORCH_ALLOC_CONF": "backend:malloc\x1b[2J"}
    done = run("apufleet-agent", "doctor", "--root", host.root, env=env)
    assert done.returncode == 1
    for text in ("FAIL mes-firmware", "20260110", "issues/5724", "FAIL torch-not-rocm"):
        assert text in done.stdout
    assert "WARN allocator-settings" in done.stdout
    assert "\x1b" not in done.stdout


def test_on_the_cpu_findings_are_warnings(host):
    host.gpu.write("fw_version/mes_fw_version", "0x00000083")
    status, found, _ = doctor(host.root, "--device", "cpu")
    assert (status, set(found)) == (0, {"mes-firmware", "torch-not-rocm"})


def test_it_works_without_torch(host, bare):
    status, found, diagnosis = doctor(host.root, "--python", bare)
    assert (status, diagnosis["verdict"]) == (0, "VERDICT_PASS")
    assert not diagnosis["runtimes"][0]["not_examined"]
    (host.root / "dev/kfd").unlink()
    status, found, _ = doctor(host.root, "--python", bare)
    assert status == 1
    assert f"{host.root}/dev/kfd does not exist" in found["kfd-access"]["evidence"]


def test_what_cannot_be_examined_is_an_error(tmp_path, host, bare):
    config = tmp_path / "agent.toml"
    config.write_text(f'[runtimes.a]\npython = "{bare}"\n[runtimes.b]\npython = "/no/python"\n')
    status, _, diagnosis = doctor(host.root, "--config", config)
    assert status == 3
    assert ["No such file" in each["problem"] for each in diagnosis["runtimes"]] == [False, True]
    status, found, _ = doctor(host.root, "--config", config, "--runtime", "a")
    assert (status, set(found)) == (0, {"no-torch"})
    assert run("apufleet-agent", "doctor", "--config", config, "--runtime", "c").returncode == 2
    assert doctor(bare, "--python", bare)[0] == 3


def test_a_stack_that_hangs_is_killed_and_reported(tmp_path, host):
    python = LightPython(tmp_path / "stack", ROCM + "torch.cuda.is_available = hang")
    status, found, _ = doctor(host.root, "--python", python, "--timeout", "6s")
    assert (status, found["old-rocm"]["severity"]) == (1, "VERDICT_WARN")
    assert "open-device on gpu: hung" in found["first-kernel"]["evidence"]
    assert not is_running(python.reached())


def test_a_probe_reports_findings_and_a_hint_after_a_crash(tmp_path, host):
    python = PlantedPython(tmp_path / "stack", ROCM + "torch.cuda.is_available = segfault")
    _, job = run_locally(tmp_path, "probe", "--case", "doctor", python=python, root=host.root)
    assert verdicts_of(job) == {
        "probe/open-device": "fail",
        "probe/doctor/old-rocm": "fail",
        "probe/doctor/padded-average-pool": "warn",
        "probe/doctor/not-examined": "skip",
    }
    cases = cases_of(job)
    assert "older than 7.2" in cases["probe/open-device"]["details"]["hint"]
    assert "died of SIGSEGV" in cases["probe/doctor/old-rocm"]["message"]
    assert set(cases["probe/doctor/old-rocm"]["details"]) == {"fix", "source"}


def test_a_probe_without_torch_still_reports_the_host(tmp_path, host, bare):
    host.gpu.write("fw_version/mes_fw_version", "0x00000083")
    _, job = run_locally(tmp_path, "probe", python=bare, root=host.root)
    assert verdicts_of(job)["runtime/start"] == "error"
    assert verdicts_of(job)["probe/doctor/mes-firmware"] == "fail"


@pytest.fixture
def public():
    """Unlike pytest's directories, one that any user may enter."""
    directory = Path(tempfile.mkdtemp())
    directory.chmod(0o755)
    yield directory
    subprocess.run(["chmod", "-R", "u+rwX", directory])
    shutil.rmtree(directory)


def test_access_is_tested_as_the_worker(tmp_path, public):
    host = SimulatedHost(public)
    (public / "dev/kfd").chmod(0o060)
    (public / "dev/dri").chmod(0o070)
    python = tmp_path / "python"
    command = [*UNPRIVILEGED, sys.executable]
    # Our own interpreter may be in root's home.
    if AS_ROOT and os.path.exists("/usr/bin/python3"):
        command = [*NOBODY, "/usr/bin/python3"]
    python.write_text(f'#!/bin/sh\nexec {shlex.join(command)} -S "$@"\n')
    python.chmod(0o755)
    status, found, diagnosis = doctor(host.root, "--python", python)
    assert status == 1, diagnosis
    assert f"{public}/dev/kfd (mode 0060, owner " in found["kfd-access"]["evidence"]
    assert f"the directory {public}/dev/dri (mode 0070" in found["render-access"]["evidence"]


def test_an_interpreter_behind_a_private_directory_is_explained(public):
    (private := public / "home").mkdir()
    (private / "python").symlink_to(sys.executable)
    (link := public / "python").symlink_to("home/python")
    assert access.obstacle(str(link), os.X_OK) == ""
    private.chmod(0)
    command = [*UNPRIVILEGED, sys.executable, "-m", "apufleet_agent", "doctor", "--python", link]
    done = subprocess.run(command, capture_output=True, text=True, env={"PATH": os.environ["PATH"]})
    assert done.returncode == 3, done.stderr
    assert f"behind the directory {private} (mode 0000" in " ".join(done.stdout.split())
