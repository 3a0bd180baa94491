"""The invariants: what the collectors say, held against what was seen from outside."""

import itertools
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from apufleet.v1 import job_pb2
from apufleet.v1.result_pb2 import VERDICT_ERROR, VERDICT_FAIL, VERDICT_PASS, VERDICT_WARN
from tests.chaos.diary_check import CASES, PLANNED, should_fail

FINAL = (job_pb2.JOB_STATE_FINISHED, job_pb2.JOB_STATE_CANCELLED, job_pb2.JOB_STATE_EXPIRED)
_RETRIES = 5
_NONCE = re.compile(rb'"nonce":"([0-9a-f]{16})"')


@dataclass
class Evidence:
    # By the seed that was sent with it, which no other job has.
    acknowledged: dict[int, str] = field(default_factory=dict)
    cancelled: set[int] = field(default_factory=set)
    # What the workers wrote, in order on each host.
    diary: list[dict] = field(default_factory=list)
    # The nonces of results whose only copy a fault destroyed. Their cases must be run again.
    destroyed: set[str] = field(default_factory=set)
    # The ids of jobs that were run again while a report rested. One result of each case is kept.
    repeated: set[str] = field(default_factory=set)
    restores: int = 0
    # The ids of jobs that a restored backup lacked.
    forgotten: set[str] = field(default_factory=set)
    # Hosts, collectors and schedules that did no work in a calm.
    wedged: list[str] = field(default_factory=list)
    # Reasons against hosts that have just passed.
    blamed: list[str] = field(default_factory=list)
    orphans: list[str] = field(default_factory=list)
    # Daemons that exited or raised when nothing had told them to, and spools that did not empty.
    mishaps: list[str] = field(default_factory=list)
    # From the API, at the end, with their cases.
    jobs: list[job_pb2.Job] = field(default_factory=list)

    def finished_results(self):
        """An agent lets a worker begin a case only once it has the result of the one before."""
        by_worker = defaultdict(list)
        for entry in self.diary:
            if entry["event"] == "begin":
                by_worker[entry["worker"]].append(entry)
        return [done for each in by_worker.values() for done, _ in itertools.pairwise(each)]


def nonces_in(journal):
    return {nonce.decode() for nonce in _NONCE.findall(journal)}


def violations(evidence):
    found = [f"orphan: {each}" for each in evidence.orphans]
    found += [f"mishap: {each}" for each in evidence.mishaps]
    found += [f"two jobs at once: {e}" for e in evidence.diary if e["event"] == "overlap"]
    found += [f"wedged: {each}" for each in evidence.wedged]
    found += [f"healthy stack blamed: {each}" for each in evidence.blamed]
    missing = set(evidence.acknowledged.values()) - {job.id for job in evidence.jobs}
    found += [f"job missing: {each}" for each in missing - evidence.forgotten]
    seeds = Counter(job.spec.seed for job in evidence.jobs)
    found += [f"job made twice: seed {seed}" for seed, count in seeds.items() if count > 1]
    ran = {e["nonce"]: (e["seed"], f"site/{e['case']}") for e in evidence.diary if "nonce" in e}
    stored = Counter()
    for job in evidence.jobs:
        found += [f"{problem}: job {job.id}" for problem in _problems(job, evidence.cancelled)]
        for case in [*job.cases, *job.superseded_cases]:
            stored[nonce := case.details.get("nonce")] += 1
            if case.verdict in (VERDICT_FAIL, VERDICT_WARN) and case.message != PLANNED:
                found.append(f"healthy stack blamed: {job.id} {case.id}: {case.message}")
            if ran.get(nonce) != (job.spec.seed, case.id):
                found.append(f"result that no worker made: {job.id} {case.id}: {case.message}")
    found += [f"result stored twice: {nonce}" for nonce, count in stored.items() if count > 1]
    again = {
        ran.get(c.details.get("nonce"))
        for j in evidence.jobs
        if j.id in evidence.repeated
        for c in j.cases
    }
    return found + [
        f"result lost: {entry}"
        for entry in evidence.finished_results()
        if entry["nonce"] not in stored and entry["nonce"] not in evidence.destroyed
        if ran[entry["nonce"]] not in again
    ]


def ran_out_of_retries(job):
    return sum(each.outcome == job_pb2.ATTEMPT_OUTCOME_LOST for each in job.attempts) > _RETRIES


def _problems(job, cancelled):
    seed = job.spec.seed
    if job.state not in FINAL:
        yield f"not final ({job.reason})"
        return
    expected = {
        f"site/{number}": VERDICT_FAIL if should_fail(seed, number) else VERDICT_PASS
        for number in range(CASES)
    }
    got = {case.id: case.verdict for case in job.cases}
    if len(got) < len(job.cases):
        yield "case counted twice"
    cut_short = job.state != job_pb2.JOB_STATE_FINISHED
    if cut_short and seed not in cancelled:
        yield "ended unasked"
    if not got.items() <= expected.items():
        yield "wrong verdict of a case"
    if len(got) < CASES and not (cut_short or ran_out_of_retries(job)):
        yield "cases missing"
    allowed = {VERDICT_ERROR} if cut_short or ran_out_of_retries(job) else {VERDICT_PASS}
    if job.verdict not in ({VERDICT_FAIL} if VERDICT_FAIL in got.values() else allowed):
        yield f"wrong verdict ({job.reason})"
