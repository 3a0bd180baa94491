"""A site's checks, kept draws, known issues and the GTT case, with real workers."""

import asyncio
import json
import re
import shlex
from pathlib import Path

from apufleet.v1.agent_pb2 import AttemptKey, Offer
from apufleet.v1.job_pb2 import JobSpec
from apufleet.v1.result_pb2 import VERDICT_WARN
from apufleet_agent.config.installation import Installation
from apufleet_agent.config.runtimes import RuntimeConfig
from apufleet_agent.idleness.monitor import IdleMonitor
from apufleet_agent.idleness.thresholds import Thresholds
from apufleet_agent.jobs.attempt import AttemptRun
from apufleet_agent.reports.journal import Journal
from apufleet_agent.runtimes.runtime import Runtime
from apufleet_agent.simulation import SimulatedHost
from apufleet_agent.telemetry.sampler import Sampler
from tests.support.engine import Engine
from tests.support.local_runs import cases_of, run_locally, verdicts_of
from tests.support.planted import PlantedPython

MANUAL = (Path(__file__).parents[3] / "docs/guides/site-checks.md").read_text()
TABLE, EXAMPLE = (re.search(f"```{kind}\n(.*?)```", MANUAL, re.S)[1] for kind in ("toml", "python"))
UNLUCKY = """
import ctypes
from apufleet_checks.cases import Case, Failure

def wrong(trial):
    if trial.plan.seed == 13:
        raise Failure("only this draw is wrong")

def crash(trial):
    if trial.plan.seed == 13:
        ctypes.string_at(0)

def cases(plan):
    return [Case("wrong", wrong, drawn=True), Case("crash", crash, drawn=True), Case("last", print)]
"""


def configure(directory, source=EXAMPLE, more=""):
    (directory / "router.py").write_text(source)
    (directory / "agent.toml").write_text(TABLE + more)
    return ("--config", directory / "agent.toml")


def test_the_manuals_example_is_listed_and_runs_through_submit(tmp_path, fleet):
    collector = fleet.collector()
    fleet.agent("halo", collector, *configure(tmp_path))
    (tmp_path / "router.py").unlink()
    assert "Our mixture-of-experts router." in collector.cli("checks").stdout
    options = ("--host", "halo", "--param", "tokens=9", "--now", "--wait", "--json")
    done = collector.cli("submit", "router", *options)
    (job,) = json.loads(done.stdout)
    assert verdicts_of(job) == {"router/gate/bf16": "pass", "router/counts": "pass"}


def test_a_container_gets_the_source_and_a_missing_package_is_an_error(tmp_path, light):
    engine = Engine(tmp_path / "engine")
    try:
        engine.add_image("rocm", "sha256:1", "registry")
        box = f'[runtimes.box]\nengine = "{engine.path}"\nimage = "rocm"\npython = "{light}"'
        config = configure(tmp_path, f"import our_kernels\n{EXAMPLE}", box)
        status, job = run_locally(tmp_path, "router", *config, python=None)
    finally:
        engine.close()
    assert status == 3
    assert "No module named 'our_kernels'" in cases_of(job)["router/list-cases"]["message"]


def test_a_luckier_seed_is_no_recovery_until_the_stack_changes(tmp_path, light):
    config = configure(tmp_path, UNLUCKY)
    for seed in ("13", "14"):
        _, job = run_locally(tmp_path, "router", *config, "--seed", seed, python=light)
        assert verdicts_of(job) == {"router/wrong": "fail", "router/crash": "fail"}
    for case in job["cases"]:
        rerun = shlex.split(case["details"]["rerun"])
        assert (case["details"]["kept_seed"], rerun[-2:]) == ("13", ["--seed", "13"])
        assert rerun[rerun.index("--config") + 1] == str(config[1])
    configure(tmp_path, UNLUCKY.replace("13", "-1"))
    status, _ = run_locally(tmp_path, "router", *config, python=light, env={"HSA_ENABLE_SDMA": "0"})
    assert status == 0
    assert json.loads((tmp_path / "state/kept-draws.json").read_text()) == {}


def test_a_known_crash_warns_but_ends_its_check_and_keeps_its_seed(tmp_path, light):
    (tmp_path / "a.py").write_text(UNLUCKY)
    tables = {"checks": {"mine": {"file": "a.py", "summary": "Ours."}}}
    installation = Installation.load((tmp_path / "agent.toml", tables), tmp_path)

    async def attempt():
        runtime = Runtime("default", RuntimeConfig(str(light)), tmp_path, tmp_path, "owner")
        offer = Offer(key=AttemptKey(job_id="a", number=1), spec=JobSpec(checks=["mine"], seed=13))
        digest = (await runtime.refresh()).fingerprint.digest
        offer.known_issues.add(id="1", cases=["mine/crash"], fingerprint_digest=digest)
        offer.known_issues.add(id="2", cases=["mine/wrong"], fingerprint_digest="another")
        offer.now, monitor = True, IdleMonitor(Sampler(tmp_path), Thresholds())
        parts = (offer, {"default": runtime}, monitor, Journal(offer.key), lambda: None)
        return await AttemptRun(*parts, installation=installation).run()

    wrong, crash = asyncio.run(attempt()).cases
    assert "known_issue" not in wrong.details
    assert (crash.verdict, crash.ended_check) == (VERDICT_WARN, True)
    assert "13" in json.loads((tmp_path / "kept-draws.json").read_text())["default cpu mine/crash"]


def test_gtt_is_judged_after_the_worker_has_gone(tmp_path):
    host = SimulatedHost(tmp_path / "root")
    host.gpu.set_memory(0, 1000)
    (used,) = {path.resolve() for path in host.root.rglob("mem_info_gtt_used")}
    fault = f"""
        import atexit, pathlib
        from apufleet_checks import devices
        stand_in = devices.Device("gpu:0", torch.device("cpu"))
        devices.open_devices = lambda name: [devices.CPU if name == "cpu" else stand_in]
        pathlib.Path("{used}").write_text("9000000000\\n")
        atexit.register(pathlib.Path("{used}").write_text, "5096\\n")
    """
    python = PlantedPython(tmp_path / "python", fault)
    cases = ("--case", "memory/patterns/small", "--case", "memory/gtt-returned")
    _, job = run_locally(
        tmp_path, "memory", *cases, "--device", "gpu,cpu", python=python, root=host.root
    )
    on_gpu, on_cpu = (case for case in job["cases"] if case["id"] == "memory/gtt-returned")
    assert (on_gpu["verdict"], on_gpu["measurements"][0]["value"]) == ("VERDICT_PASS", 4096)
    assert (on_cpu["verdict"], on_cpu["message"]) == ("VERDICT_SKIP", "the CPU device holds no GTT")
