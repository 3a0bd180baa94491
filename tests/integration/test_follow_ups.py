"""--repro, --workarounds and `apufleet repro`, with real workers."""

import subprocess

import pytest

from apufleet import __version__, follow_ups
from apufleet.errors import InvalidInput
from apufleet.printing.troubles import print_alike
from apufleet.v1.health_pb2 import HEALTH_FAILING
from apufleet.v1.job_pb2 import FollowUp, Job
from apufleet_agent.runtimes import host_packages
from apufleet_agent.simulation import SimulatedHost
from tests.support import repros
from tests.support.fleet import run
from tests.support.light_runtime import LightPython
from tests.support.local_runs import TINY, cases_of, run_locally
from tests.support.planted import AFTER_MM, PlantedPython
from tests.support.planted_llama import llama_folder, planted
from tests.support.programs import program
from tests.support.receivers import listen  # noqa: F401
from tests.support.scripted_agent import case
from tests.support.waiting import wait_for

ONE = ("matmul", *TINY, "--param", "layouts=nn")
CASE = "matmul/fp32/16"
LOST_ROWS = AFTER_MM % "out[10:] = 0"
SDMA_OFF = "export HSA_ENABLE_SDMA=0"


def failing(directory, when):
    fault = f"before('mm', lambda: 1 / 0, lambda *_: {when})"
    return LightPython(
        directory / "stack", f"import itertools; calls = itertools.count(1)\n{fault}"
    )


def test_a_wrong_result_gets_a_script_that_needs_only_torch_and_a_report(tmp_path):
    python = PlantedPython(tmp_path / "stack", LOST_ROWS)
    status, job = run_locally(tmp_path, *ONE, "--repro", tmp_path / "out", python=python)
    said = cases_of(job)[CASE]["details"]["repro"]
    assert (status, said.split("; ")[:2]) == (
        1,
        ["torch.mm gives a wrong result in fp32", "fails from 11 rows in x"],
    )
    script, report = tmp_path / "out/repro.py", (tmp_path / "out/report.md").read_text()
    assert f"```py\n{script.read_text()}```" in report
    assert f"| host's apufleet | {__version__} |" in report
    assert repros.run_alone(script, repros.torch_alone(tmp_path / "packages")).returncode == 0
    again = run("apufleet-agent", "run", *ONE, "--python", python, "--repro", tmp_path / "out")
    assert (again.returncode, "is not empty" in again.stderr) == (2, True)


@pytest.mark.parametrize(
    ("fault", "says"),
    [
        ("len(out) > 10 and segfault()", "torch.mm crashes with SIGSEGV in fp32; fails from 11"),
        ("len(out) > 10 and torch.ones(2).view(3)", "torch.mm raises an error in fp32; fails from"),
        ("hang()", "hangs in fp32"),
    ],
)
@pytest.mark.slow
def test_so_do_a_crash_an_exception_and_a_hang(tmp_path, fault, says):
    python = PlantedPython(tmp_path / "stack", AFTER_MM % fault)
    hurry = ["--timeout", "4s"] * ("hang" in fault)
    _, job = run_locally(tmp_path, *ONE, *hurry, "--repro", tmp_path / "out", python=python)
    said = cases_of(job)[CASE]["details"]["repro"]
    assert says in said
    assert "does not reproduce" not in said
    alone = repros.torch_alone(tmp_path / "packages")
    assert repros.run_alone(tmp_path / "out/repro.py", alone).returncode == 0


@pytest.mark.slow
def test_a_script_that_does_not_reproduce_its_failure_says_so(tmp_path):
    fault = AFTER_MM % "out += 9 * ('apufleet_checks' in sys.modules)"
    python = PlantedPython(tmp_path / "stack", fault)
    _, job = run_locally(tmp_path, *ONE, "--repro", tmp_path / "out", python=python)
    assert "does not reproduce it: it exited with 0" in cases_of(job)[CASE]["details"]["repro"]


def test_a_failure_of_llm_gets_its_model_and_a_shell_script(tmp_path):
    program("curl")
    folder, out = planted(tmp_path / "build", "rope"), tmp_path / "out"
    options = ["--llama-cpp", folder, "--case", "dense-f16/flash", "--repro", out]
    _, job = run_locally(tmp_path, "llm", *options, python=None)
    said = cases_of(job)["llm/dense-f16/flash"]["details"]["repro"]
    assert said.endswith("-np 1 -c 256"), said
    assert (out / "model.gguf").exists()
    assert repros.run_shell(out / "repro.sh", llama_folder()).returncode == 0
    assert not list((tmp_path / "state/cache").glob("*/repro-*"))


@pytest.mark.parametrize(
    ("when", "answer"),
    [
        ("os.getenv('HSA_ENABLE_SDMA') != '0'", f"{CASE} passes with this:\n{SDMA_OFF}"),
        # In the first worker at once, and in the others once in some runs, whatever is set.
        (
            "next(calls) == 4 or not (os.path.exists(HERE + '/reached') or mark())",
            f"no switch cures {CASE}; tried hipblaslt, rocblas,",
        ),
    ],
)
def test_a_failure_is_reported_with_the_switch_that_cures_it_or_with_none(tmp_path, when, answer):
    python = failing(tmp_path, when)
    status, job = run_locally(tmp_path, *ONE, "--workarounds", python=python)
    assert status == 1
    assert cases_of(job)[CASE]["details"]["workarounds"].startswith(answer)


def test_a_cure_stands_although_the_fault_then_stops(tmp_path):
    stops = "os.getenv('TORCH_BLAS_PREFER_HIPBLASLT') == '0' and mark()"
    cured = "os.path.exists(HERE + '/reached') or os.getenv('TORCH_BLAS_PREFER_HIPBLASLT')"
    when = f"not (({stops}) or {cured})"
    _, job = run_locally(tmp_path, *ONE, "--workarounds", python=failing(tmp_path, when))
    assert cases_of(job)[CASE]["details"]["workarounds"].endswith("PREFER_HIPBLASLT=1")


@pytest.mark.parametrize("allowed", [False, True])
def test_a_case_that_has_reset_the_gpu_is_followed_up_only_if_asked(tmp_path, allowed):
    host = SimulatedHost(tmp_path / "root")
    line = f"3,900,3600000000,-;amdgpu {host.gpu.pci}: amdgpu: GPU reset begin!"
    reset = f"print({line!r}, file=open('{host.root}/dev/kmsg', 'a'), flush=True)"
    python = failing(tmp_path, f"os.getenv('HSA_ENABLE_SDMA') != '0' and not {reset}")
    options = ["--device", "cpu", "--workarounds", *["--allow-reset"] * allowed]
    _, job = run_locally(tmp_path, *ONE, *options, python=python, root=host.root)
    said = cases_of(job)[CASE]["details"]["workarounds"]
    assert said.endswith(SDMA_OFF if allowed else "only with --allow-reset")
    assert ((host.root / "dev/kmsg").read_text().count("reset begin") > 1) == allowed


def test_a_failure_of_a_running_server_is_not_followed_up(capsys):
    failed = case("llm/dense", "fail", details={"rerun": "apufleet-agent run llm"})
    job = Job(spec={"provides": "ollama"}, cases=[failed], verdict="VERDICT_FAIL")
    print_alike([job])
    assert "--workarounds" not in capsys.readouterr().out
    with pytest.raises(InvalidInput, match="already running"):
        follow_ups.spec_for(job, failed, FollowUp.KIND_REPRO)


def test_a_failures_message_points_to_the_flags(tmp_path):
    options = ["--python", failing(tmp_path, "True"), "--device", "cpu", "--state-dir", tmp_path]
    assert "Add --workarounds" in run("apufleet-agent", "run", *ONE, *options).stdout


def test_in_a_fleet_the_answer_is_in_the_finding_the_page_and_a_message(fleet, tmp_path, listen):  # noqa: F811
    hook = listen()
    collector = fleet.collector("--notify", hook.url)
    fleet.agent("a", collector, python=failing(tmp_path, "os.getenv('HSA_ENABLE_SDMA') != '0'"))
    assert collector.cli("submit", *ONE, "--host", "a", "--wait").returncode == 1
    wait_for(lambda: SDMA_OFF in str(hook.got), "the message")
    with collector.client() as client:
        [finding] = client.findings()
        assert client.host("a").health == HEALTH_FAILING
    assert SDMA_OFF in collector.cli("findings").stdout
    assert SDMA_OFF in collector.get(f"/findings/{finding.id}")[1]


@pytest.mark.slow
def test_a_stored_jobs_failure_gets_a_script_from_its_host(fleet, tmp_path):
    collector, python = fleet.collector(), PlantedPython(tmp_path / "stack", LOST_ROWS)
    fleet.agent("a", collector, python=python)
    # Which keeps the search for a workaround from taking the host.
    assert collector.cli("cordon", "a").returncode == 0
    with collector.client() as client:
        [job] = client.submit("matmul", hosts="a", params=dict(x.split("=") for x in ONE[2::2]))
        client.wait(job, timeout=90)
    done = collector.cli("repro", job.id, tmp_path / "out")
    assert (done.returncode, "fails from 11 rows" in done.stdout) == (0, True), done.stderr
    assert "torch.mm(x, mat2)" in (tmp_path / "out/report.md").read_text()
    assert subprocess.run([python.path, tmp_path / "out/repro.py"]).returncode == 1
    wrong = collector.cli("repro", job.id, tmp_path / "more", "--case", "softmax")
    assert (wrong.returncode, "no failing case that matches" in wrong.stderr) == (2, True)


def test_the_distribution_and_its_packages_are_read(tmp_path):
    program("dpkg-query")
    for folder in ("etc", "var/lib/dpkg"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "etc/os-release").write_text('NAME=Ubuntu\nPRETTY_NAME="Ubuntu 26.04 LTS"\n')
    entry = "Package: {}\nStatus: install ok installed\nArchitecture: all\nVersion: {}\n\n"
    listed = entry.format("linux-firmware", "20260622-0ubuntu1")
    (tmp_path / "var/lib/dpkg/status").write_text(
        listed + entry.format("mesa-vulkan-drivers", "26.2.3")
    )
    assert host_packages.read(tmp_path) == {
        "apufleet": __version__,
        "distribution": "Ubuntu 26.04 LTS",
        "linux-firmware": "linux-firmware 20260622-0ubuntu1",
        "mesa": "mesa-vulkan-drivers 26.2.3",
    }
