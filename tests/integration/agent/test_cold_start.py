"""With no --timeout, a slow host that finishes cases is given the time, and says what it does."""

import asyncio
import tomllib

import pytest

from apufleet import specs
from apufleet.printing import words
from apufleet.v1 import job_pb2
from apufleet.v1.job_pb2 import JobSpec
from apufleet.v1.result_pb2 import VERDICT_ERROR, VERDICT_PASS
from apufleet_agent.config.runtimes import Flags, load_runtimes
from apufleet_agent.jobs import session
from apufleet_agent.jobs.local import LocalJob
from tests.support.light_runtime import write_config

CHECK = """
import time
from apufleet_checks.cases import Case

def slow(trial):
    for _ in range(trial.plan.seed):
        time.sleep(0.1)
        trial.beat()

def cases(plan):
    return [Case(str(number), slow, compiles=number > 0) for number in range(5)]
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs the check, with cases of `tenths` of a second each, under a default timeout of 2 s."""
    monkeypatch.setattr(specs, "DEFAULT_TIMEOUT", 2)
    path = write_config(tmp_path, CHECK)
    config = (path, tomllib.loads(path.read_text()))

    def run(tenths, show=lambda job: None, **fields):
        spec, runtimes = (
            JobSpec(checks=["site"], seed=tenths, **fields),
            load_runtimes(config, Flags()),
        )
        return asyncio.run(
            LocalJob(spec, "host", runtimes, tmp_path, tmp_path / "state", config).run(show)
        )

    return run


def test_a_check_outlasts_the_default_timeout_but_not_one_that_is_given(run):
    assert run(6).verdict == VERDICT_PASS
    job = run(6, timeout={"seconds": 2})
    assert (job.verdict, "give a longer --timeout" in job.reason) == (VERDICT_ERROR, True)


def test_it_goes_on_in_a_new_attempt_at_the_limit_of_one(run, monkeypatch):
    monkeypatch.setattr(specs, "time_limit", lambda *_: 4)
    job = run(9)
    assert (job.verdict, job.tally.passed) == (VERDICT_PASS, 5)
    assert job.attempts[0].outcome == job_pb2.ATTEMPT_OUTCOME_YIELDED


def test_a_case_that_never_ends_is_still_bounded(run, monkeypatch):
    monkeypatch.setattr(session, "_MAX_CASE", 1)
    assert run(1000).verdict == VERDICT_ERROR


def test_progress_says_that_it_is_compiling_only_the_first_time(run):
    first, second = set(), set()
    run(0, lambda job: first.add(words.activity(job)))
    run(0, lambda job: second.add(words.activity(job)))
    doing = "site on cpu (1 of 1), compiling kernels"
    assert first - second == {f"{doing}, case {number} of 5" for number in range(2, 6)}
