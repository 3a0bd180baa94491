"""What `run` keeps, and what the next run and `health` make of it."""

import asyncio
import json
import shlex
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from apufleet.v1.job_pb2 import JobSpec
from apufleet.v1.result_pb2 import VERDICT_PASS
from apufleet_agent.config.runtimes import Flags, load_runtimes
from apufleet_agent.health import run_record
from apufleet_agent.health.assessment import State, assess
from apufleet_agent.health.gathering import gather
from apufleet_agent.jobs import kept_runs
from apufleet_agent.jobs.local import LocalJob
from apufleet_agent.simulation import SimulatedHost
from tests.support.fleet import run
from tests.support.light_runtime import LightPython
from tests.support.local_runs import run_locally

# It is in transfer/floats/10, a basic case.
BREAKABLE = "before('randn', lambda: 1 / 0, lambda *_: os.path.exists(f'{HERE}/broken'))"


class Box:
    def __init__(self, directory):
        self.state, self.root = directory / "state", directory / "root"
        self.runs = run_record.folder(self.state)
        self.python = LightPython(directory / "venv", BREAKABLE)
        self.set_kernel("6.18.1")

    def set_kernel(self, release):
        (self.root / "proc/sys/kernel").mkdir(parents=True, exist_ok=True)
        (self.root / "proc/sys/kernel/osrelease").write_text(release)

    def command(self, *arguments):
        return run("apufleet-agent", *arguments, "--state-dir", self.state, "--root", self.root)

    def ended(self, *checks, python=None, **spec):
        """A job that has run, and is yet to be kept."""
        runtimes = load_runtimes(None, Flags((python or self.python).path))
        spec = JobSpec(checks=checks or ["quick"], **spec)
        job = LocalJob(spec, "box", runtimes, self.root, self.state)
        asyncio.run(job.run(lambda _: None))
        return job

    def run(self, *checks, **options):
        assert self.ended(*checks, **options).keep() == []

    def status(self):
        return assess(gather(self.state, self.root, fresh=True), (), None)

    def health(self):
        status = self.status()
        return status.state, [each.kind for each in status.problems][:1]

    def kept(self):
        return sorted(self.runs.glob("*.run"))


OK, UNTESTED = (State.OK, []), (State.UNKNOWN, ["untested"])
FAILING = State.CRITICAL, ["own_failure"]


@pytest.fixture
def box(tmp_path):
    return Box(tmp_path)


def set_broken(python, broken=True):
    (python.directory / "broken").touch() if broken else (python.directory / "broken").unlink()


def upgrade(python, version):
    package = python.directory / "torch"
    (package / "version.py").write_text(f'__version__ = "{version}"\nhip = cuda = None\n')
    shutil.rmtree(package / "__pycache__", ignore_errors=True)


def test_an_update_that_breaks_a_case_is_named_until_it_is_mended(box):
    quick = ("run", "transfer", "probe", "numerics", "attention", "--python", box.python)
    assert box.command("health").returncode == 3
    assert "First run" in box.command(*quick).stdout
    assert box.health() == OK

    upgrade(box.python, "2.10.0+light")
    set_broken(box.python)
    assert box.health() == UNTESTED
    for title in ("Changed since the run of", "Still worse than in the run of"):
        done = box.command(*quick)
        told = " ".join(done.stdout.partition(title)[2].split())
        assert done.returncode == 1
        assert "torch 2.4.0+light -> 2.10.0+light broke transfer/floats/10" in told

    critical = box.command("health", "--json")
    problem = json.loads(critical.stdout)["problems"][0]
    assert (critical.returncode, problem["kind"]) == (2, "own_failure")
    set_broken(box.python, False)
    again = run(*shlex.split(problem["command"]))
    assert "recovered transfer/floats/10" in " ".join(again.stdout.split())
    assert box.health() != FAILING
    box.run()
    assert box.command("health").stdout.startswith("APUFLEET OK - passed attention, ")


def test_only_the_basic_cases_on_the_present_stack_make_a_host_healthy(box, monkeypatch):
    box.run("matmul")
    assert box.health() == UNTESTED
    box.run(env={"ROCBLAS_USE_HIPBLASLT": "1"})
    assert box.health() == UNTESTED
    box.run()
    assert box.health() == OK
    with monkeypatch.context() as later:
        now = time.time()
        later.setattr(time, "time", lambda: now + 9 * 86400)
        assert box.health() == (State.WARNING, ["stale"])
    box.set_kernel("6.19.0")
    assert box.health() == UNTESTED
    box.set_kernel("6.18.1")
    shutil.rmtree(box.python.directory)
    assert box.health()[0] == State.UNKNOWN


def test_a_pass_on_the_cpu_says_nothing_of_the_gpu(box):
    SimulatedHost(box.root)
    box.run(devices=["cpu"])
    assert box.health() == UNTESTED


def test_a_failure_outlasts_other_checks_and_a_pass_in_another_venv(box, tmp_path):
    set_broken(box.python)
    box.run()
    box.run("matmul")
    box.run(python=LightPython(tmp_path / "other"))
    assert box.health() == FAILING
    assert f"health --forget {box.python}" in box.status().remark
    assert box.command("health", "--forget", box.python).returncode == 0


def test_a_mistyped_path_leaves_the_health_alone(box):
    box.run()
    box.command("run", "quick", "--python", shutil.which("false"))
    assert box.health() == OK


def test_the_store_is_bounded_and_keeps_the_only_run_of_a_case(box, monkeypatch):
    monkeypatch.setattr(kept_runs, "MAX_RUNS", 7)
    set_broken(box.python)
    box.run("transfer")
    (first,) = box.kept()
    repeat = box.ended("matmul")
    assert [repeat.keep() for _ in range(12)] == [[]] * 12
    assert (len(box.kept()), box.kept()[0]) == (7, first)
    monkeypatch.setattr(kept_runs, "MAX_BYTES", limit := 3 * box.kept()[-1].stat().st_size)
    repeat.keep()
    assert 0 < sum(path.stat().st_size for path in box.kept()) <= limit
    assert box.health() == FAILING


def test_runs_that_end_together_are_all_kept_and_counted(box):
    set_broken(box.python)
    jobs = [box.ended(check) for check in ("transfer", "probe", "matmul")]
    with ThreadPoolExecutor(len(jobs)) as pool:
        assert list(pool.map(LocalJob.keep, jobs)) == [[]] * 3
    assert [path.name[:6] for path in box.kept()] == ["000001", "000002", "000003"]
    assert {each.check for each in box.status().checks} == {"transfer", "probe", "matmul"}


def test_damage_costs_only_the_file_that_has_it(box):
    job = box.ended()
    job.keep()
    whole = box.kept()[0].read_bytes()
    for content in (b"", whole[:-9], whole[:40] + bytes(8) + whole[48:]):
        box.kept()[-1].with_name("000099-a.run").write_bytes(content)
        (problem,) = job.keep()
        assert "000099-a.run is damaged" in problem
        assert job.job.since_last_run.earlier[0].compared
    assert len(box.kept()) == 4

    (box.runs / run_record.FILE).write_text('{"runtimes": [')
    assert box.health()[0] == State.UNKNOWN
    (problem,) = job.keep()
    assert "`health` starts afresh" in problem
    assert box.health() == OK


def test_a_failure_that_cannot_be_written_leaves_no_pass_standing(box):
    box.run()
    set_broken(box.python)
    (box.runs / "lock").unlink()
    (box.runs / "lock").mkdir()
    job = box.ended()
    (problem,) = job.keep()
    assert "not kept for later comparisons or for `health`" in problem
    assert job.job.since_last_run.earlier[0].cases[0].case_id == "transfer/floats/10"
    assert box.health()[0] == State.UNKNOWN


def test_a_run_needs_no_state_directory(box):
    box.state = box.root / "proc/sys/kernel/osrelease/state"
    done = box.command("run", "transfer", "--python", box.python)
    assert (done.returncode, "PASS" in done.stdout) == (0, True)
    assert "Not a directory" in done.stderr.partition("This run is not kept")[2]


# Each worker takes the next speed from a file, where 0 is a wrong answer, -1 a skip, -2 an error.
PACED = """
from apufleet_checks import cases
real, share = cases.Trial.measure, []
def measure(trial, name, value, unit, better, *samples):
    if not share:
        first, *rest = open(f"{HERE}/speeds").read().split()
        open(f"{HERE}/speeds", "w").write(" ".join(rest))
        share.append(float(first))
    if share[0] < 0:
        raise (cases.Skip if share[0] == -1 else cases.Untestable)("out of memory")
    if name == "throughput":
        real(trial, name, 1e12 / (1 / share[0]) if "/16" in trial.case_id else 1e12, unit, better)
cases.Trial.measure = measure
"""


@pytest.mark.parametrize(
    ("speeds", "told", "kept"),
    [
        ("0.5 0.6 1", [], 1),
        ("0.5 0.6 0.4 0.5 0.5 -1 0.5 -1 -2", ["DIFFERENCE_SLOWER"], 0.6),
        ("0.5" + " -1" * 8, ["DIFFERENCE_SLOWER"], 0.5),
        ("0.5 0", ["DIFFERENCE_BROKE"], None),
    ],
)
def test_a_slower_speed_is_timed_again_in_fresh_workers(tmp_path, speeds, told, kept):
    python = LightPython(tmp_path / "paced", PACED)
    (python.directory / "speeds").write_text(f"1 {speeds}")
    asked = ("matmul", "--param", "sizes=16,32", "--param", "dtypes=fp32")
    _, (status, job) = (run_locally(tmp_path, *asked, python=python) for _ in range(2))
    [earlier] = job["since_last_run"]["earlier"]
    assert [each["difference"] for each in earlier.get("cases", [])] == told
    assert (status, len(job["attempts"])) == (int(not kept), len(speeds.split()))
    retimed, other = job["cases"]
    assert (other["id"], other["attempt"]) == ("matmul/fp32/32", 1)
    assert not kept or retimed["measurements"][0]["value"] == pytest.approx(kept * 1e12)
    [tested] = run_record.load(run_record.folder(tmp_path / "state")).runtimes
    assert b"out of memory" not in tested.record


TROUBLES = {
    "exit": "import atexit; atexit.register(os.abort)",
    "crash": "sys.modules['apufleet_checks.transfer'].cases = lambda _: [cases.Case('x', die)]",
}


@pytest.mark.parametrize("trouble", TROUBLES)
def test_trouble_elsewhere_neither_prevents_a_retiming_nor_is_ended_by_it(box, trouble):
    fault = f"{PACED}def die(_): os.abort()\n{TROUBLES[trouble]}"
    python = LightPython(box.root.parent / "paced", fault)
    (python.directory / "speeds").write_text("1 0.5 1")
    asked = {"python": python, "params": {"sizes": "16", "dtypes": "fp32"}}
    box.run("matmul", **asked)
    job = box.ended("matmul", "transfer", **asked)
    assert (job.keep(), len(job.job.attempts)) == ([], 2)
    [troubled] = (case for case in job.job.cases if case.verdict != VERDICT_PASS)
    assert troubled.id in str(box.status())


def test_retimings_that_take_long_end_after_three(box, monkeypatch):
    monkeypatch.setattr("apufleet_agent.jobs.local._RETIMING_SECONDS", 0)
    python = LightPython(box.root.parent / "paced", PACED)
    (python.directory / "speeds").write_text("1 0.5 0.5 0.5 0.5 1")
    asked = {"python": python, "params": {"sizes": "16", "dtypes": "fp32"}}
    box.run("matmul", **asked)
    assert len(box.ended("matmul", **asked).job.attempts) == 4
