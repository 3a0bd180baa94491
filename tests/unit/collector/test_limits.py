"""The limits: that the manual states them, and what happens past them."""

import pytest

from apufleet import names, parameters, quantities, specs
from apufleet.errors import InvalidInput
from apufleet.v1 import job_pb2
from apufleet.v1.access_pb2 import CreateTokenRequest
from apufleet.v1.agent_pb2 import AttemptKey
from apufleet.v1.fleet_pb2 import ListJobsResponse
from apufleet.v1.result_pb2 import VERDICT_ERROR
from apufleet_collector.access import tokens
from apufleet_collector.db import pagination, quotas
from apufleet_collector.findings import time_series, triage
from apufleet_collector.hosts import cordons
from apufleet_collector.jobs import known_issues, submission
from apufleet_collector.policy import windows
from apufleet_collector.rpc import size_limits, validation
from apufleet_collector.schedules import definitions
from tests.support.programs import ROOT
from tests.support.scripted_agent import case, hello, report, timing

STATED = {
    "A gRPC message": f"{size_limits.MAX_MESSAGE_BYTES >> 20} MiB",
    "An operator's request": f"{validation.MAX_REQUEST_BYTES >> 20} MiB",
    "Characters in a `request_id`": submission.MAX_REQUEST_ID,
    "Jobs queued for one host": quotas.MAX_QUEUED_A_HOST,
    "Jobs queued in all": quotas.MAX_QUEUED,
    "A job's spec": f"{submission.MAX_SPEC_BYTES >> 10} KiB",
    "Variants in a job": specs.MAX_VARIANTS,
    "Devices in a job": specs.MAX_DEVICES,
    "Case patterns in a job": specs.MAX_PATTERNS,
    "Characters in a case pattern": specs.MAX_PATTERN_LENGTH,
    "Patterns for hosts": names.MAX_HOST_PATTERNS,
    "Characters in a pattern for hosts": names.MAX_HOST_PATTERN_LENGTH,
    "Characters in a variable's": specs.MAX_VARIABLE_LENGTH,
    "Values of one parameter": parameters.MAX_VALUES,
    "`--timeout`": f"{specs.MAX_TIMEOUT // 86400} days",
    "Any other length of time": f"{quantities.MAX_SECONDS // 86400:,} days",
    "Schedules": definitions.MAX_SCHEDULES,
    "Windows in a schedule": windows.MAX_WINDOWS,
    "Known issues": known_issues.MAX_ISSUES,
    "Case patterns in a known issue": known_issues.MAX_PATTERNS,
    "Characters in a known issue's": known_issues.MAX_TEXT,
    "Characters in a cordon's": cordons.MAX_REASON,
    "Characters in a finding's": triage.MAX_NOTE,
    "Live tokens": quotas.MAX_TOKENS,
    "Rows in a page": pagination.MAX_SIZE,
    "Points of one series": time_series.MAX_POINTS,
    "An agent's introduction": f"{validation.MAX_HELLO_BYTES >> 20} MiB",
    "A host's description": f"{validation.MAX_HOST_BYTES >> 20} MiB",
    "Attempts that an agent lists": validation.MAX_ATTEMPTS_LISTED,
    "Labels on a host": names.MAX_LABELS,
    "Characters in a label's": names.MAX_LABEL_VALUE,
    "Runtimes on a host": validation.MAX_RUNTIMES,
    "GPUs in a host": validation.MAX_GPUS,
    "A report": f"{size_limits.MAX_REPORT_BYTES >> 20} MiB",
    "Cases in a report": size_limits.MAX_CASES,
    "Measurements in a report": size_limits.MAX_MEASUREMENTS,
    "Measurements in a case": validation.MAX_MEASUREMENTS_A_CASE,
    "Details in a case": validation.MAX_ENTRIES,
    "Samples in a measurement": validation.MAX_SAMPLES,
    "Characters in a case's message": validation.MAX_TEXT,
    "Characters in a case id": validation.MAX_SHORT_TEXT,
    "Characters in a check": validation.MAX_NAME,
    "Components of a fingerprint": validation.MAX_ENTRIES,
    "Kernel events in a report": validation.MAX_EVENTS,
    "Series of timings": quotas.MAX_SERIES_A_HOST,
    "Standing verdicts": quotas.MAX_STANDINGS_A_HOST,
}
KEY = AttemptKey(job_id="a", number=1)


def test_the_manual_states_the_real_limits():
    lines = (ROOT / "docs/reference/limits.md").read_text().splitlines()
    rows = [line.strip("| ").split(" | ") for line in lines if line.startswith("| ")]
    for what, limit in STATED.items():
        stated = next(row[1] for row in rows if row[0].startswith(what))
        assert stated == (limit if isinstance(limit, str) else f"{limit:,}"), what


def test_full_queues_and_too_many_tokens_are_refused(store, monkeypatch):
    for name, limit in (("MAX_QUEUED_A_HOST", 2), ("MAX_QUEUED", 4), ("MAX_TOKENS", 1)):
        monkeypatch.setattr(quotas, name, limit)
    host_epoch, _, _ = map(store.connect, "abc")
    store.submit("a", request_id="first")
    store.submit("a")
    with pytest.raises(InvalidInput, match="a has reached the limit of 2 queued jobs"):
        store.submit("a", "b")
    with pytest.raises(InvalidInput, match="3 more would pass the limit of 4"):
        store.submit()
    assert store.submit("a", request_id="first")
    store.start(host_epoch)
    assert len(store.submit()) == 3

    request = CreateTokenRequest(role="ROLE_VIEWER", lifetime={"seconds": 5})
    store.write(tokens.create, request, "", "admin")
    with pytest.raises(InvalidInput, match="at most 1 live tokens"):
        store.write(tokens.create, request, "", "admin")
    store.wait(6)
    store.write(tokens.create, request, "", "admin")


def test_a_host_cannot_gain_series_without_end(store, monkeypatch):
    monkeypatch.setattr(quotas, "MAX_SERIES_A_HOST", 1)
    host_epoch = store.connect()
    for _ in range(2):
        store.submit()
        store.run(host_epoch, timing("matmul/a", 1))
    store.submit()
    with pytest.raises(InvalidInput, match="at most 1 series"):
        store.run(host_epoch, timing("matmul/b", 1))


@pytest.mark.parametrize("limit", ["MAX_CASES", "MAX_MEASUREMENTS", "MAX_REPORT_BYTES"])
def test_a_flood_of_cases_keeps_its_failures_and_is_never_a_pass(monkeypatch, limit):
    monkeypatch.setattr(size_limits, limit, 20_000 if "BYTES" in limit else 100)
    flood = [timing(f"matmul/{number}", 1) for number in range(1000)]
    sent = report(KEY, *flood, case("matmul/last", "fail"), outcome="yielded")
    validation.repair_report(sent)
    assert len(sent.cases) < 250
    assert sent.ByteSize() <= size_limits.MAX_REPORT_BYTES
    assert [each.id for each in sent.cases[-2:]] == ["matmul/last", "matmul/report"]
    assert sent.cases[-1].verdict == VERDICT_ERROR
    assert f"{1002 - len(sent.cases)} of 1,001 cases" in sent.cases[-1].message
    assert sent.attempt.outcome == job_pb2.ATTEMPT_OUTCOME_COMPLETED


def test_a_case_says_what_was_left_out_of_it():
    numbers = [{"name": "first", "samples": [1] * 10_003}, *[{"name": "more"}] * 1001]
    details = {f"key{number:03}": "" for number in range(257)}
    sent = report(KEY, case("probe/a", measurements=numbers, details=details))
    validation.repair_report(sent)
    [kept] = sent.cases
    assert (len(kept.measurements), len(kept.measurements[0].samples)) == (1000, 10_000)
    assert {key: kept.details[key] for key in kept.details if key.startswith("left_out")} == {
        "left_out.details": "1",
        "left_out.measurements": "2",
        "left_out.samples.first": "3",
    }


def test_a_host_with_too_many_runtimes_is_refused():
    greeting = hello("halo")
    for number in range(64):
        greeting.host.runtimes.add(name=f"r{number}")
    with pytest.raises(InvalidInput, match="at most 64 runtimes"):
        validation.check_hello(greeting)


def test_a_reply_is_made_to_fit(monkeypatch):
    monkeypatch.setattr(size_limits, "_MOST_BYTES", 10_000)

    def fitted(reply):
        return size_limits.truncated(lambda: reply)()

    job = fitted(job_pb2.Job(cases=[case("probe/a", message="x" * 99_999), case("probe/b")]))
    assert (len(job.cases), job.cases[0].message[-4:], job.reason) == (2, "x...", "")
    job = fitted(job_pb2.Job(cases=[case(f"probe/{number}") for number in range(999)]))
    assert 0 < job.ByteSize() <= 10_000
    assert "too large to be shown whole" in job.reason
    with pytest.raises(InvalidInput, match="smaller page_size"):
        fitted(ListJobsResponse(jobs=[{"id": "a" * 16}] * 999))
