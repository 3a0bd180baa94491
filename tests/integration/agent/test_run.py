"""`apufleet-agent run` with real workers, healthy and not."""

import json
import os
import shlex
import signal
import subprocess
import sys
import venv

import pytest

from apufleet_agent.simulation import SimulatedHost
from tests.support.fleet import run
from tests.support.light_runtime import LightPython
from tests.support.local_runs import TINY, cases_of, run_locally, verdicts_of
from tests.support.planted import PlantedPython
from tests.support.processes import is_running, stat
from tests.support.programs import BIN, conda_torch
from tests.support.waiting import wait_for

THREE_CHECKS = ("probe", "transfer", "matmul", *TINY, "--param", "buffers=1KiB")
# Of the cases above, transfer/floats/10 is the first to call torch.randn.
IN_TRANSFER = "before('randn', %s, lambda size, *_: size == 10)"


def test_a_healthy_run_prints_a_table_and_writes_the_job(tmp_path):
    host = SimulatedHost(tmp_path / "root")
    done = run(
        *("apufleet-agent", "run", *THREE_CHECKS, "--device", "cpu", "--root", host.root),
        *("--state-dir", tmp_path / "state", "--output", tmp_path / "job.json"),
        env={"HSA_XNACK": "1", "HF_TOKEN": "hunter2"},
    )
    assert done.returncode == 0, done.stderr
    assert "fp32/16" in done.stdout
    assert "transfer" in done.stderr
    job = json.loads(text := (tmp_path / "job.json").read_text())
    assert {name: verdict for name, verdict in verdicts_of(job).items() if verdict != "pass"} == {
        "probe/doctor/torch-not-rocm": "warn"
    }
    components = job["attempts"][0]["fingerprint"]["components"]
    assert (components["gfx_target"], components["env.HSA_XNACK"]) == ("gfx1151", "1")
    assert components["torch"] == cases_of(job)["probe/versions"]["details"]["torch"]
    assert {"name": "socket_power", "value": 9}.items() <= (
        cases_of(job)["probe/host"]["measurements"][2].items()
    )
    assert "hunter2" not in text


def test_a_segfault_names_its_case_and_the_other_checks_go_on(tmp_path):
    fault = IN_TRANSFER % "lambda: (print('last words', flush=True), segfault())"
    python = PlantedPython(tmp_path / "stack", fault)
    status, job = run_locally(tmp_path, *THREE_CHECKS, python=python)
    assert (status, job["attempts"][0]["outcome"]) == (1, "ATTEMPT_OUTCOME_CRASHED")
    verdicts = verdicts_of(job)
    assert verdicts["transfer/create"] == verdicts["matmul/fp32/16"] == "pass"
    assert [name for name in verdicts if verdicts[name] != "pass"] == ["transfer/floats/10"]
    details = cases_of(job)["transfer/floats/10"]["details"]
    assert details["signal"] == "SIGSEGV"
    assert "last words" in details["stderr"]
    assert details["not_run"].startswith("3 later cases")

    _, again = run_locally(tmp_path, *shlex.split(details["rerun"])[2:], python=None)
    assert verdicts_of(again) == {"transfer/floats/10": "fail"}
    assert again["spec"]["seed"] == job["spec"]["seed"]


def test_a_hang_fails_its_case_and_leaves_no_process(tmp_path):
    python = LightPython(tmp_path / "stack", IN_TRANSFER % "hang")
    status, job = run_locally(tmp_path, *THREE_CHECKS, "--timeout", "6s", python=python)
    assert (status, job["attempts"][0]["outcome"]) == (1, "ATTEMPT_OUTCOME_TIMED_OUT")
    assert "transfer/floats/10: hung: no progress for 3 s" in job["reason"]
    assert verdicts_of(job)["matmul/fp32/16"] == "pass"
    assert not is_running(python.reached())


def test_an_exception_fails_its_case_and_the_next_check_gets_a_fresh_worker(tmp_path):
    fault = """
    def explode():
        torch.mm = None
        raise RuntimeError("HIP error: invalid device function \\0\\udc80")
    """
    python = PlantedPython(tmp_path / "stack", fault + IN_TRANSFER % "explode")
    status, job = run_locally(tmp_path, *THREE_CHECKS, python=python)
    assert (status, job["attempts"][0]["outcome"]) == (1, "ATTEMPT_OUTCOME_COMPLETED")
    assert job["tally"]["failed"] == 1
    case = cases_of(job)["transfer/floats/10"]
    assert "invalid device function" in case["message"]
    assert "torch.randn(" in case["details"]["traceback"]
    assert verdicts_of(job)["transfer/subclass"] == verdicts_of(job)["matmul/fp32/16"] == "pass"


def test_an_error_that_breaks_the_device_ends_the_check(tmp_path):
    fault = IN_TRANSFER % "lambda: (setattr(torch, 'ones', None), 1 / 0)"
    _, job = run_locally(tmp_path, "transfer", python=PlantedPython(tmp_path / "stack", fault))
    assert verdicts_of(job) == {"transfer/create": "pass", "transfer/floats/10": "fail"}


def test_a_crash_on_opening_the_gpu_keeps_the_versions(tmp_path):
    python = LightPython(tmp_path / "stack", "torch.cuda.is_available = segfault")
    status, job = run_locally(tmp_path, "probe", "--device", "gpu", python=python)
    assert status == 1
    assert verdicts_of(job)["probe/versions"] == "pass"
    assert cases_of(job)["probe/open-device"]["details"]["signal"] == "SIGSEGV"


def test_a_runtime_that_cannot_use_the_device_is_told_so_once(tmp_path):
    status, job = run_locally(tmp_path, "correctness", "matmul", *TINY, "--device", "gpu")
    troubled = [
        case for case in job["cases"] if case["verdict"] in ("VERDICT_ERROR", "VERDICT_FAIL")
    ]
    assert (status, [case["id"] for case in troubled]) == (3, ["probe/open-device"])
    assert "transfer, numerics, attention, matmul" in troubled[0]["details"]["not_run"]
    assert {case["check"] for case in job["cases"]} == {"probe"}


def test_a_device_that_cannot_be_used_does_not_stop_another(tmp_path, light):
    _, job = run_locally(tmp_path, *THREE_CHECKS, "--device", "gpu,cpu", python=light)
    ran = {(case["check"], case["device"]) for case in job["cases"]}
    assert ran == {("probe", "gpu"), ("probe", "cpu"), ("transfer", "cpu"), ("matmul", "cpu")}


def test_quick_passes_on_the_oldest_torch_and_python(tmp_path):
    status, job = run_locally(tmp_path, "quick", python=conda_torch("2.4.1"))
    assert status == 0, job["reason"]
    assert cases_of(job)["probe/versions"]["details"]["python"].startswith("3.10.")
    assert job["tally"]["passed"] > 50


def test_a_known_fault_is_a_prominent_warning_and_fails_only_a_strict_job(tmp_path):
    fault = """
    real = torch.nn.functional.scaled_dot_product_attention
    def attend(q, *others, **options):
        fused = torch.backends.cuda.flash_sdp_enabled() and q.shape[-1] > 256
        return real(q, *others, **options) + 512 * fused
    torch.nn.functional.scaled_dot_product_attention = attend
    from apufleet_checks import devices, inventory
    devices.Device.architecture = "gfx1151"
    inventory.aotriton_version = lambda _: "0.12.50"
    """
    python = PlantedPython(tmp_path / "stack", fault)
    arguments = ("attention", "--case", "*/head-512", "--device", "cpu")
    places = ("--python", python, "--state-dir", tmp_path / "state")
    done = run("apufleet-agent", "run", *arguments, *places)
    assert done.returncode == 0, done.stdout
    assert "Known fault: this torch gives wrong answers" in "".join(done.stdout.splitlines()[-5:])
    status, job = run_locally(tmp_path, *arguments, "--strict", python=python)
    assert (status, job["tally"]["failed"], job["tally"]["passed"]) == (1, 6, 3)
    assert "--strict" in cases_of(job)["attention/flash/head-512/fp16"]["details"]["rerun"]


def test_running_out_of_time_while_progressing_is_an_error(tmp_path):
    python = LightPython(tmp_path / "stack", "before('mm', lambda: time.sleep(0.05))")
    arguments = ("matmul", "--param", "sizes=16", "--param", "steps=1000", "--timeout", "4s")
    status, job = run_locally(tmp_path, *arguments, python=python)
    assert (status, verdicts_of(job)) == (3, {"matmul/fp32/16": "error"})
    assert "still making progress" in job["reason"]


def test_a_hang_late_in_the_timeout_is_still_a_hang(tmp_path):
    fault = """
    started = time.monotonic()
    before('mm', lambda: time.sleep(0.05) if time.monotonic() < started + 4.5 else hang())
    """
    arguments = ("matmul", "--param", "sizes=16", "--param", "steps=1000", "--timeout", "6s")
    status, job = run_locally(tmp_path, *arguments, python=LightPython(tmp_path / "s", fault))
    assert (status, "hung" in job["reason"]) == (1, True)


def test_a_device_with_no_memory_at_all_is_not_a_pass(tmp_path):
    fault = """
    def full(*_, **__):
        raise torch.OutOfMemoryError("HIP out of memory")
    torch.Tensor.to = full
    """
    python = PlantedPython(tmp_path / "stack", fault)
    status, job = run_locally(tmp_path, "transfer", "--case", "bytes", python=python)
    assert (status, list(verdicts_of(job).values())) == (3, ["error", "error", "skip"])


def test_a_hang_at_exit_is_only_a_warning(tmp_path):
    python = LightPython(tmp_path / "stack", "import atexit; atexit.register(hang)")
    status, job = run_locally(tmp_path, "matmul", *TINY, "--timeout", "8s", python=python)
    assert (status, verdicts_of(job)) == (0, {"matmul/fp32/16": "pass", "matmul/exit": "warn"})
    assert not is_running(python.reached())


def test_noise_on_stdout_does_not_disturb_the_protocol(tmp_path):
    fault = "before('randn', lambda: os.write(1, b'\\xff{}' * 3_000_000))"
    python = LightPython(tmp_path / "stack", fault, shell="printf 'Welcome, no newline'")
    assert run_locally(tmp_path, "matmul", *TINY, python=python)[0] == 0


def test_each_variant_gets_a_process_with_its_own_variables(tmp_path):
    status, job = run_locally(
        *(tmp_path, "probe", "--case", "settings", "--env", "HSA_ENABLE_SDMA=0"),
        *("--variant", "default", "--variant", "OMP_NUM_THREADS=1,HSA_OVERRIDE_GFX_VERSION="),
        env={"HSA_OVERRIDE_GFX_VERSION": "11.0.0"},
    )
    plain, changed = (found["variables"] for found in job["attempts"][0]["environments"])
    assert status == 0
    assert plain["HSA_OVERRIDE_GFX_VERSION"] == "11.0.0"
    assert plain["HSA_ENABLE_SDMA"] == changed["HSA_ENABLE_SDMA"] == "0"
    assert "HSA_OVERRIDE_GFX_VERSION" not in changed
    assert job["cases"][1]["details"]["threads"] == "1"


def test_a_variable_that_the_runtime_overrides_is_an_error(tmp_path):
    python = LightPython(tmp_path / "stack", shell="export HSA_ENABLE_SDMA=1")
    status, job = run_locally(tmp_path, "probe", "--env", "HSA_ENABLE_SDMA=0", python=python)
    assert status == 3
    assert "the job sets HSA_ENABLE_SDMA=0, but the worker got 1" in job["reason"]


def test_a_host_with_an_amd_gpu_never_falls_back_to_the_cpu(tmp_path):
    root = SimulatedHost(tmp_path / "root").root
    status, job = run_locally(tmp_path, "matmul", "--env", "CUDA_VISIBLE_DEVICES=-1", root=root)
    assert (status, verdicts_of(job)) == (3, {"matmul/open-device": "error"})
    assert "--device cpu" in job["cases"][0]["message"]


def test_a_job_in_which_nothing_ran_is_an_error(tmp_path, light):
    status, job = run_locally(tmp_path, "probe", "--case", "no-such-case", python=light)
    assert (status, job["verdict"]) == (3, "VERDICT_ERROR")


@pytest.mark.parametrize(
    ("python", "cause"),
    [("/no/such/python", "No such file"), ("/bin/false", "exited with status 1 at its start")],
)
def test_an_unusable_interpreter_is_named(tmp_path, python, cause):
    status, job = run_locally(tmp_path, "probe", python=python)
    assert status == 3
    assert python in job["reason"]
    assert cause in job["reason"]


def test_the_agents_packages_are_not_exposed_to_the_worker(tmp_path):
    venv.create(tmp_path / "bare")
    env = {"PYTHONPATH": os.pathsep.join(path for path in sys.path if "site-packages" in path)}
    status, job = run_locally(tmp_path, "probe", python=tmp_path / "bare", env=env)
    assert status == 3
    assert "has no torch" in job["reason"]


def test_a_worker_killed_again_and_again_is_an_error_after_five_retries(tmp_path):
    python = PlantedPython(tmp_path / "stack", shell="kill -KILL $$")
    status, job = run_locally(tmp_path, "probe", python=python)
    assert status == 3
    assert [attempt["outcome"] for attempt in job["attempts"]] == ["ATTEMPT_OUTCOME_LOST"] * 6


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_a_hung_worker_ends_with_the_agent(tmp_path, how):
    python = LightPython(tmp_path / "stack", IN_TRANSFER % "hang")
    arguments = ["transfer", "--json", "--device", "cpu", "--python", python.path]
    command = [BIN / "apufleet-agent", "run", *arguments, "--state-dir", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as agent:
        worker = wait_for(python.reached, "the hang")
        assert int(stat(worker)[2]) != os.getpgid(agent.pid)
        agent.send_signal(how)
        output = agent.communicate(timeout=30)[0]
    wait_for(lambda: not is_running(worker), "the worker to die", timeout=20)
    if how == signal.SIGINT:
        job = json.loads(output)
        assert (agent.returncode, job["state"]) == (3, "JOB_STATE_CANCELLED")
        assert verdicts_of(job) == {"transfer/create": "pass"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["matmull"], "did you mean 'matmul'"),
        (["matmul", "--param", "size=4"], "did you mean 'sizes'"),
        (["matmul", "--param", "sizes=0"], "out of range"),
        (["probe", "--runtime", "defualt"], "did you mean 'default'"),
        (["probe", "--env", "HSA_TOOLS_LIB=x.so"], "unknown variable"),
        (["probe", "--output", "/no/such/job.json"], "cannot write"),
    ],
)
def test_a_mistake_is_refused_before_anything_runs(arguments, message):
    done = run("apufleet-agent", "run", *arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
    assert "Traceback" not in done.stderr
