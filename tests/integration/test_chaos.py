"""A short chaos run on each database, and proof that its checker can fail."""

import re
import subprocess
import sys

import pytest

from apufleet.v1 import job_pb2
from apufleet.v1.result_pb2 import VERDICT_FAIL, VERDICT_PASS
from tests.chaos import faults
from tests.chaos.diary_check import CASES, PLANNED
from tests.chaos.evidence import Evidence, violations
from tests.support.programs import ROOT


@pytest.mark.timeout(400)
@pytest.mark.slow
@pytest.mark.parametrize("engine", ["sqlite", "postgresql"])
def test_one_fault_of_each_kind_breaks_no_invariant(request, engine):
    if engine == "postgresql":
        # Skips where there is none.
        request.getfixturevalue("postgres")
    count = len(faults.WEIGHTS) - len(faults.NEED_POSTGRESQL) * (engine == "sqlite")
    options = f"--db {engine} --faults {count} --hosts 2 --seed 1 --minutes 3".split()
    command = [sys.executable, "-m", "tests.chaos", *options]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(re.search(r"results stored +(\d+)", done.stdout)[1]) > CASES


def sound():
    """One job, whose first case fails as planned."""
    job = job_pb2.Job(id="j", spec={"seed": 0}, state="JOB_STATE_FINISHED", verdict=VERDICT_FAIL)
    evidence = Evidence(acknowledged={0: "j"}, jobs=[job])
    for number in range(CASES):
        verdict, nonce = VERDICT_PASS if number else VERDICT_FAIL, str(number)
        job.cases.add(id=f"site/{number}", verdict=verdict, details={"nonce": nonce})
        job.cases[-1].message = "" if number else PLANNED
        entry = {"event": "begin", "worker": "w", "seed": 0, "case": number, "nonce": nonce}
        evidence.diary.append(entry)
    return evidence


def run_again(evidence):
    evidence.diary.append({**evidence.diary[2], "worker": "later", "nonce": "again"})
    evidence.jobs[0].cases[2].details["nonce"] = "again"


PLANTED = {
    "job missing": lambda e: e.acknowledged.update({1: "k"}),
    "job made twice": lambda e: e.jobs.append(job_pb2.Job(id="k", spec={"seed": 0})),
    "not final": lambda e: setattr(e.jobs[0], "state", job_pb2.JOB_STATE_RUNNING),
    "ended unasked": lambda e: setattr(e.jobs[0], "state", job_pb2.JOB_STATE_EXPIRED),
    "wrong verdict": lambda e: setattr(e.jobs[0], "verdict", VERDICT_PASS),
    "cases missing": lambda e: e.jobs[0].cases.pop(),
    "result lost": run_again,
    "result stored twice": lambda e: e.jobs[0].superseded_cases.append(e.jobs[0].cases[1]),
    "result that no worker made": lambda e: e.diary.pop(),
    "two jobs at once": lambda e: e.diary.append({"event": "overlap"}),
    "healthy stack blamed": lambda e: setattr(e.jobs[0].cases[0], "message", "hung"),
    "wedged": lambda e: e.wedged.append("host-0"),
    "orphan": lambda e: e.orphans.append("host-0 has workers [7]"),
}


@pytest.mark.parametrize("name", PLANTED)
def test_the_checker_finds_a_planted_violation(name):
    evidence = sound()
    assert violations(evidence) == []
    PLANTED[name](evidence)
    assert any(each.startswith(name) for each in violations(evidence))
