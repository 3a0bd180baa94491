"""A small fleet's past, made through the store's own functions, with rows in every table."""

from datetime import timedelta

from sqlalchemy import func, insert, select

from apufleet.tokens import Secret
from apufleet.v1 import access_pb2, fleet_pb2, job_pb2
from apufleet.v1.agent_pb2 import EnrollRequest, EventBatch
from apufleet.v1.finding_pb2 import ListFindingsRequest
from apufleet.v1.history_pb2 import ListSeriesRequest
from apufleet_collector.access import audit_log, tokens
from apufleet_collector.db import schema
from apufleet_collector.findings import time_series, triage
from apufleet_collector.hosts import inventory, kernel_events
from apufleet_collector.jobs import known_issues, listing
from apufleet_collector.maintenance import retention
from apufleet_collector.schedules import definitions
from tests.support.scripted_agent import case, schedule, timing

GEMM = "matmul/bf16/4096"
# Of the host "halo". Nothing but the samples knows it.
CREDENTIAL = Secret("0" * 16, "0" * 48)
EVENT = {"kind": "reset", "boot_id": "boot-1", "sequence": 7, "message": "GPU reset begin!"}


def fill(store):
    """It ends with a regression on "halo", an attempt open on "other" and a job waiting."""
    halo, other = store.connect("halo", labels={"rack": "a"}), store.connect("other")

    def run(host_epoch, *cases, **attempt):
        store.wait(1)
        store.submit("halo" if host_epoch is halo else "other")
        return store.run(host_epoch, *cases, **attempt)

    sensors = {"samples": 5, "clock_hertz": {"minimum": 2e9, "mean": 2.5e9, "maximum": 2.9e9}}
    for speed, stack in [(30e12, "a")] * 10 + [(20e12, "b")] * 4:
        gemm = timing(GEMM, speed, telemetry=sensors, details={"größe": "4096"})
        gemm.measurements[0].samples.extend([speed * 0.99, speed])
        run(halo, case("probe/kernel"), gemm, stack=stack, telemetry=sensors)
    for speed in [30e12] * 10 + [20e12]:
        run(other, case("probe/kernel"), timing(GEMM, speed))
    run(
        other,
        case("probe/kernel", "fail", message="it hung"),
        *(case(f"probe/{n}", "error", details={"traceback": "one line\n" * 99}) for n in "ab"),
        outcome="crashed",
        harm=job_pb2.Harm(case_id="probe/kernel", reason="the GPU was reset"),
        kernel_events=[EVENT],
        environments=[{"variables": {"HSA_ENABLE_SDMA": "0"}}],
    )
    store.write(kernel_events.store, other.host_id, EventBatch(events=[{"event": EVENT}]).events)
    issue = fleet_pb2.CreateKnownIssueRequest(cases=["probe/x"], reason="known", host="halo")
    store.write(known_issues.create, issue)
    store.write(audit_log.record, tokens.ANONYMOUS, issue)
    store.write(tokens.create, access_pb2.CreateTokenRequest(role="ROLE_VIEWER"), "", "admin")
    joining = EnrollRequest(host="halo", token_id=CREDENTIAL.id, secret_hash=CREDENTIAL.hash)
    store.write(tokens.enroll, joining, "join")
    with store.database.writing() as db:
        cure = {
            "subject": "s",
            "build": "b",
            "job": "j",
            "answer": "it passes",
            "cured": True,
            "tries": 1,
        }
        db.execute(insert(schema.workarounds), cure)
        db.execute(insert(schema.former_names), {"name": "old", "host_id": other.host_id})
    store.apply(schedule(cron="0 22 * * *", time_zone="Europe/Berlin", on_join=True))
    store.connect("newcomer")
    store.submit("other", request_id="twice")
    store.submit("halo")
    store.start(other)
    with store.database.writing() as db:
        retention.advance_clock(db, store.now, timedelta())


def facts(store):
    """What the API says of it, as JSON holds it, without wording that a release may improve."""
    with store.database.reading() as db:
        now = store.now
        ended = ["FINDING_STATE_OPEN", "FINDING_STATE_RESOLVED"]
        listed = listing.page(db, fleet_pb2.ListJobsRequest(), now).jobs
        return {
            "hosts": {
                host.name: dict(host.labels)
                for host in inventory.page(db, fleet_pb2.ListHostsRequest(), now).hosts
            },
            "jobs": [_job(listing.get(db, job.id, now)) for job in listed],
            "findings": [
                [each.id, each.host, each.kind, each.state, each.cause.first_bad_job_id]
                for each in triage.page(db, ListFindingsRequest(states=ended), now).findings
            ],
            "series": [
                [each.host, [point.value for point in each.points]]
                for each in time_series.page(db, ListSeriesRequest()).series
            ],
            "schedules": [
                [each.name, each.cron, each.time_zone]
                for each in definitions.page(db, fleet_pb2.ListSchedulesRequest(), now).schedules
            ],
            "events": [
                [each.host, each.kind, each.time.ToJsonString()]
                for each in kernel_events.page(db, fleet_pb2.ListEventsRequest()).events
            ],
            "known_issues": [
                each.id
                for each in known_issues.page(db, fleet_pb2.ListKnownIssuesRequest()).known_issues
            ],
            "credential": tokens.identify(db, CREDENTIAL, now).host,
        }


def counts(database):
    with database.reading() as db:
        return {
            name: db.scalar(select(func.count()).select_from(table))
            for name, table in schema.metadata.tables.items()
        }


def _job(job):
    cases = [
        [
            each.id,
            each.verdict,
            each.message,
            dict(each.details),
            each.telemetry.clock_hertz.mean,
            [[number.name, number.value, *number.samples] for number in each.measurements],
        ]
        for each in job.cases
    ]
    attempts = [[each.outcome, each.fingerprint.digest] for each in job.attempts]
    created = job.created_at.ToJsonString()
    return [job.id, job.host, job.state, job.verdict, created, attempts, cases]
