"""A worker that slows down with a new kernel, from its first run to the finding."""

from apufleet.v1.finding_pb2 import FINDING_KIND_REGRESSION
from apufleet_agent.simulation import SimulatedHost
from tests.support.light_runtime import LightPython
from tests.support.waiting import wait_for

# Each product also sleeps, which is steady however busy the test machine is.
SLOWED = """
pause = 0.25 if os.path.exists(f"{HERE}/gate") else 0.05
before("mm", lambda: time.sleep(pause), when=lambda a, *_: len(a) == 32)
"""
PARAMS = {"sizes": 32, "dtypes": "fp32", "steps": 3, "warmup": 0, "threads": 1}


def test_a_slower_kernel_is_one_finding_that_names_it(fleet, tmp_path):
    follow_a_slowdown(fleet, tmp_path, LightPython)


def follow_a_slowdown(fleet, tmp_path, interpreter):
    """`make torches` runs this with the real benchmark too."""
    python, host = interpreter(tmp_path / "python", SLOWED), SimulatedHost(tmp_path / "root")
    collector = fleet.collector("--headline", "matmul/fp32/32")
    (config := tmp_path / "agent.toml").write_text('idle.aftermath = "0"')
    agent = fleet.agent("halo", collector, "--config", config, root=host.root, python=python)
    with collector.client() as client:

        def benchmark():
            return client.submit("matmul", all=True, params=PARAMS)[0]

        client.wait([benchmark() for _ in range(5)])
        agent.stop()
        host.write("proc/sys/kernel/osrelease", "6.19.1-simulated")
        host.reboot()
        python.open_gate()
        agent.start()
        benchmark()
        [finding] = wait_for(lambda: list(client.findings()), "the finding")
        assert [job.rerun for job in client.jobs()] == [True] * 2 + [False] * 6

    assert finding.kind == FINDING_KIND_REGRESSION
    assert finding.cases[0].change < -0.5
    assert finding.cause.summary == "kernel 6.18.9-simulated -> 6.19.1-simulated"
    assert "6.19.1-simulated" in collector.cli("findings").stdout
    metrics = collector.metrics()
    assert ',host="halo",kind="regression",state="open"' in metrics
    assert 'apufleet_benchmark_baseline_ratio{case="matmul/fp32/32"' in metrics
    assert 'apufleet_verdict{check="matmul",device="cpu",host="halo"' in metrics
