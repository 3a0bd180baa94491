"""Container runtimes, through a stand-in engine whose worker is not the client's child."""

import sys

import pytest

from apufleet.v1 import job_pb2
from tests.support.engine import Engine
from tests.support.light_runtime import LightPython
from tests.support.local_runs import TINY, cases_of, run_locally
from tests.support.processes import ancestors, is_running
from tests.support.waiting import wait_for


@pytest.fixture
def engine(tmp_path):
    engine = Engine(tmp_path / "engine")
    yield engine
    engine.close()


def configure(engine, python=sys.executable, arguments=()):
    path = engine.directory / "agent.toml"
    path.write_text(
        f'[runtimes.box]\nengine = "{engine.path}"\nimage = "rocm"\npython = "{python}"\n'
        f'arguments = {list(arguments)}\ndevice = "cpu"\nenv.HSA_USE_SVM = 0\n'
    )
    return ("--config", path)


def test_a_job_pulls_the_image_and_runs_in_it(tmp_path, engine):
    engine.add_image("rocm", "sha256:1", "registry", ROCM_PATH="/rocm", HSA_ENABLE_SDMA="0")
    status, job = run_locally(
        *(tmp_path, "probe", *configure(engine), "--env", "HSA_ENABLE_SDMA="),
        python=None,
        env={"HSA_XNACK": "1"},
    )
    attempt = job["attempts"][0]
    assert status == 0, job["reason"]
    assert attempt["fingerprint"]["components"]["image"] == "sha256:1"
    assert attempt["environments"][0]["variables"] == {"ROCM_PATH": "/rocm", "HSA_USE_SVM": "0"}
    assert len(list(tmp_path.glob("state/cache/box/*/miopen"))) == 1
    # Open to whichever user the container runs as, and to none of the host's.
    modes = [
        (tmp_path / path).stat().st_mode & 0o7777 for path in ("state/cache", "state/cache/box")
    ]
    assert modes == [0o700, 0o1777]
    assert not engine.containers()


def test_a_start_error_keeps_its_cause(tmp_path, engine):
    engine.add_image("rocm", "sha256:1")
    config = configure(engine, arguments=["--device=/no/kfd"])
    status, job = run_locally(tmp_path, "probe", *config, python=None)
    assert status == 3
    assert job["reason"].endswith("at its start: docker: no such device /no/kfd")


def test_an_image_that_cannot_be_pulled_is_an_error(tmp_path, engine):
    status, job = run_locally(tmp_path, "probe", *configure(engine), python=None)
    assert status == 3
    assert "image rocm is not available: Error: No such image" in job["reason"]


def test_a_crash_in_a_container_gives_its_signal(tmp_path, engine):
    engine.add_image("rocm", "sha256:1")
    config = configure(engine, LightPython(tmp_path / "stack", "before('mm', segfault)"))
    _, job = run_locally(tmp_path, "matmul", *TINY, *config, python=None)
    assert cases_of(job)["matmul/fp32/16"]["details"]["signal"] == "SIGSEGV"


def test_a_failure_of_the_engine_is_a_loss_and_not_a_crash(tmp_path, engine):
    engine.add_image("rocm", "sha256:1")
    once = "os.path.exists(f'{HERE}/reached') or (mark(), os._exit(125))"
    config = configure(engine, LightPython(tmp_path / "stack", f"before('mm', lambda: {once})"))
    status, job = run_locally(tmp_path, "matmul", *TINY, *config, python=None)
    assert (status, job["attempts"][0]["outcome"]) == (0, "ATTEMPT_OUTCOME_LOST")


def test_a_hung_container_is_stopped_through_the_engine(tmp_path, engine):
    engine.add_image("rocm", "sha256:1")
    python = LightPython(tmp_path / "stack", "before('mm', hang)")
    config = configure(engine, python, ["--keep-stdin"])
    status, _ = run_locally(tmp_path, "matmul", *TINY, "--timeout", "6s", *config, python=None)
    assert status == 1
    wait_for(lambda: not is_running(python.reached()), "the worker to die", timeout=10)
    assert not engine.containers()


@pytest.mark.parametrize("stdin_closes", [True, False])
def test_no_container_outlasts_a_killed_agent_and_its_restart(
    tmp_path, fleet, engine, stdin_closes
):
    engine.add_image("rocm", "sha256:1")
    python = LightPython(tmp_path / "stack", "before('mm', hang)")
    collector = fleet.collector()
    config = configure(engine, python, [] if stdin_closes else ["--keep-stdin"])
    agent = fleet.agent("a", collector, *config, python=None)
    with collector.client() as client:
        (job,) = client.submit(["matmul"], hosts=["a"], now=True)
        worker = wait_for(python.reached, "the hang")
        assert agent.process.pid not in ancestors(worker)
        agent.kill()
        client.cancel(job.id)
        if not stdin_closes:
            assert is_running(worker)
            agent.start()
        wait_for(lambda: not is_running(worker), "the worker to die", timeout=30)
        assert client.job(job.id).state == job_pb2.JOB_STATE_CANCELLED
