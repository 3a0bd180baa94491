"""Results in which nearly every case fails: stored once, read whole, and summed up cheaply."""

import json
import random
from collections import Counter

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from sqlalchemy import event, func, select, text

from apufleet import report_parts
from apufleet.errors import InvalidInput
from apufleet.v1.agent_pb2 import AttemptReport
from apufleet.v1.comparison_pb2 import ListResultsRequest
from apufleet.v1.finding_pb2 import AcknowledgeFindingRequest
from apufleet_collector.db import schema
from apufleet_collector.findings import triage
from apufleet_collector.findings.shared_failures import _Counts
from apufleet_collector.views import exports, fleet
from tests.support.scripted_agent import case

FRAMES = "Traceback (most recent call last):\n" + '  File "steps.py", line 218, in run\n' * 40


def broken(number, message="RuntimeError: HIP error: invalid device function"):
    name = f"matmul/fp16/{number}"
    details = {
        "traceback": f'{FRAMES}  File "op{number % 3}.py"\n{message}\n',
        "rerun": f"apufleet-agent run matmul --case {name} --seed 7",
        "op": f"mm({number})",
    }
    return case(name, "fail", message=message, details=details)


def as_queried(store, job):
    query = text(
        "SELECT r.message, r.details FROM case_results r JOIN attempts a ON a.id = r.attempt_id "
        "JOIN jobs j ON j.id = a.job_id WHERE j.public_id = :job ORDER BY r.position"
    )
    with store.database.reading() as db:
        rows = db.execute(query, {"job": job.id}).all()
    return [(m, json.loads(d) if isinstance(d, str) else d or {}) for m, d in rows]


@pytest.mark.parametrize("message", ["the same error in every case", "an error at the shape {}"])
def test_a_text_is_stored_once_and_comes_back_whole(store, message):
    host, cases = store.connect(), [broken(n, message.format(n)) for n in range(300)]
    store.submit()
    job = store.run(host, *cases)
    sent = [(each.message, dict(each.details)) for each in cases]
    assert [(each.message, dict(each.details)) for each in job.cases] == sent
    assert as_queried(store, job) == sent
    with store.database.reading() as db:
        own = func.length(schema.case_rows.c.details.cast(schema.Text))
        stored = db.scalar(select(func.sum(func.length(schema.case_texts.c.rest))))
        assert stored < 1.3 * len(FRAMES)
        assert db.scalar(select(func.max(own))) < 60
        wanted = "SELECT details ->> 'traceback' FROM case_results WHERE position = 7"
        assert db.scalar(text(wanted)) == cases[7].details["traceback"]
    [finding] = store.read(triage.unended)
    told = {each.case_id: each.message for each in store.read(triage.get, finding.id).cases}
    assert told == {each.id: each.message for each in cases}


PIECES = [
    "\x01",
    "\x02",
    "probe/1",
    "ü😀'\"\\" * 8,
    "long " * 110,
    "a message of some length.",
    "7",
]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=4).map("".join)


@settings(max_examples=40, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.tuples(TEXTS, st.dictionaries(st.sampled_from("ab"), TEXTS)), min_size=1))
def test_any_texts_come_back_as_they_were_sent(store, sent):
    host = store.connect()
    store.submit()
    job = store.run(
        host, *(case(f"probe/{n}", message=m, details=d) for n, (m, d) in enumerate(sent))
    )
    assert [(each.message, dict(each.details)) for each in job.cases] == sent
    assert as_queried(store, job) == sent


def test_no_view_of_the_fleet_reads_the_cases_of_a_finding(store):
    hosts = [store.connect(name) for name in "abcd"]
    store.submit()
    for host in hosts:
        store.run(host, *map(broken, range(50)))
    first = store.read(triage.unended)[0]
    store.write(triage.acknowledge, AcknowledgeFindingRequest(id=first.id))
    statements = []
    event.listen(store.database.engine, "before_cursor_execute", lambda *a: statements.append(a[2]))
    assert [each.case_count for each in store.read(triage.unended)] == [50] * 4
    failures = store.read(fleet.failures)
    assert [each.place[0] for each in failures if each.acknowledged] == [first.host]
    assert all(each.shared for each in failures)
    assert not [each for each in statements if "finding_cases" in each]


def test_a_finding_follows_its_cases_as_they_recover(store):
    host = store.connect()
    for passing in (0, 2):
        store.submit()
        store.run(host, *(case(broken(n).id) if n < passing else broken(n) for n in range(3)))
    [finding] = store.read(triage.unended)
    assert (finding.cases[0].case_id, finding.case_count) == ("matmul/fp16/2", 3)


def test_an_export_takes_one_page_however_many_cases_do_not_match(store):
    host = store.connect()
    for _ in range(12):
        store.submit()
        store.run(host, *(case(f"matmul/{n}", measurements=[{"value": n}]) for n in range(1000)))
    with store.database.reading() as db:
        page = exports.page(db, ListResultsRequest(cases=["matmul/77"]))
    assert [each.case.measurements[0].value for each in page.results] == [77] * 12
    assert not page.next_page_token


def test_counting_by_digits_equals_counting_each_case():
    chance, counts = random.Random(1), _Counts()
    sets = [chance.getrandbits(64) & chance.getrandbits(64) for _ in range(200)]
    for each in sets:
        counts.add(each)
    expected = Counter()
    for bit in range(64):
        expected[sum(each >> bit & 1 for each in sets)] |= 1 << bit
    assert counts.split(2**64 - 1) == expected


def test_a_large_report_travels_in_parts_and_damaged_ones_are_refused():
    report = AttemptReport(cases=map(broken, range(5000)))
    parts = [each.report_part for each in report_parts.requests(report)]
    packed = b"".join(each.data for each in parts)
    assert [each.last for each in parts] == [False] * (len(parts) - 1) + [True]
    assert len(packed) < report.ByteSize() / 20
    assert report_parts.unpack(packed, 64 << 20) == report
    for damaged, room in ((packed[:-9], 64 << 20), (packed[9:], 64 << 20), (packed, 1 << 20)):
        with pytest.raises(InvalidInput, match="a report"):
            report_parts.unpack(damaged, room)
