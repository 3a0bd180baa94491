import math
from datetime import timedelta

import pytest

from apufleet.errors import InvalidInput, NotFound
from apufleet.printing.jobs import print_job
from apufleet.v1.agent_pb2 import AgedEvent, EventBatch
from apufleet.v1.event_pb2 import KernelEvent
from apufleet.v1.fleet_pb2 import ListEventsRequest, ListJobsRequest
from apufleet_collector.dispatch import reports
from apufleet_collector.hosts import kernel_events
from apufleet_collector.jobs import listing
from apufleet_collector.rpc import validation
from tests.support.scripted_agent import case, report


def aged(sequence, age=0, kind="reset", **fields):
    event = KernelEvent(sequence=sequence, kind=kind, **fields)
    return AgedEvent(event=event, age=timedelta(seconds=age))


def send(store, host_epoch, *entries):
    batch = EventBatch(events=entries)
    validation.repair_events(batch)
    store.write(kernel_events.store, host_epoch.host_id, batch.events)


def listed(store, **fields):
    found, request = [], ListEventsRequest(page_size=2, **fields)
    while True:
        with store.database.reading() as db:
            page = kernel_events.page(db, request)
        found += page.events
        if not page.next_page_token:
            return found
        request.page_token = page.next_page_token


def test_a_repeat_adds_only_a_culprit(store):
    host_epoch = store.connect()
    send(store, host_epoch, aged(1, 60))
    began = store.now - timedelta(seconds=60)
    store.wait(500)
    send(store, host_epoch, aged(1, process="python", pid=9), aged(1))
    [event] = listed(store)
    assert (event.host, event.process, event.time.seconds) == ("halo", "python", began.timestamp())
    send(store, host_epoch, aged(1, boot_id="next"))
    send(store, store.connect("other"), aged(1))
    assert len(listed(store)) == 3


def test_order_pages_and_filters(store):
    send(store, store.connect("a"), aged(1, 10), aged(2, 10, "smu"), aged(3, 10), aged(4, 1))
    send(store, store.connect("b"), aged(5, 100, "mes"), aged(6, 5))

    def sequences(**filters):
        return [event.sequence for event in listed(store, **filters)]

    assert sequences() == [4, 6, 3, 2, 1, 5]
    assert sequences(host="b") == [6, 5]
    assert sequences(kinds=["smu", "mes"]) == [2, 5]
    assert sequences(since=store.now - timedelta(seconds=5)) == [4, 6]
    with pytest.raises(InvalidInput, match="did you mean 'reset'"):
        sequences(kinds=["rest"])
    with pytest.raises(NotFound, match="unknown host"):
        sequences(host="c")
    with pytest.raises(InvalidInput, match="since"):
        sequences(since={"seconds": 1 << 60})
    with pytest.raises(InvalidInput, match="page_token"):
        sequences(page_token="x")


def test_an_unfit_event_is_repaired(store):
    unfit = aged(2**64 - 1, process="a\0", pid=2**32 - 1, seconds_since_boot=math.nan)
    unfit.age.seconds = 1 << 60
    send(store, store.connect(), unfit, aged(1, -5, boot_id="b" * 9000))
    newer, older = listed(store)
    assert newer.time.seconds == store.now.timestamp()
    assert older.process == "a\N{REPLACEMENT CHARACTER}"


def test_a_result_carries_its_events(store, capsys):
    host_epoch = store.connect()
    store.submit()
    told = report(store.start(host_epoch).key, case("probe/a"))
    told.attempt.kernel_events.add(kind="page_fault", process="a\x1b[2J", pid=7, sequence=3)
    assert not store.write(reports.store_report, host_epoch.host_id, told)
    job = store.job(told.key.job_id)
    assert job.attempts[0].kernel_events == told.attempt.kernel_events
    assert not store.read(listing.page, ListJobsRequest()).jobs[0].attempts[0].kernel_events
    print_job(job)
    assert "1 page_fault event: a\\x1b[2J (7)" in capsys.readouterr().out
    print_job(job, verbose=True)
    assert "page_fault  a\\x1b[2J (7)" in capsys.readouterr().out
