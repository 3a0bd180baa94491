"""The disk space of a real `correctness` result, with its job, attempt and indexes."""

import sys
from datetime import UTC, datetime

from google.protobuf import json_format

from apufleet.v1.agent_pb2 import AttemptReport
from apufleet.v1.job_pb2 import Job
from apufleet_collector.db import urls
from apufleet_collector.db.database import opened
from apufleet_collector.dispatch import offers, reports
from apufleet_collector.jobs import listing
from apufleet_collector.jobs.submission import submit
from apufleet_collector.policy.eligibility import AgentState
from tests.benchmarks import engines, simulated_hosts
from tests.support import fleet as commands
from tests.support.scripted_agent import submission

RESULTS = 100
# Nightly runs on 1,000 hosts.
A_YEAR = 365 * 1000


def run(fleet, report):
    options = ["--python", sys.executable, "--device", "cpu", "--state-dir", fleet.directory]
    done = commands.run("apufleet-agent", "run", "correctness", "--json", *options, timeout=900)
    assert done.returncode == 0, done.stderr
    job = json_format.Parse(done.stdout, Job())
    report.add("cases", len(job.cases))
    report.add("measurements", sum(len(case.measurements) for case in job.cases))
    for engine in engines.chosen():
        with engines.empty_database(engine, fleet.directory) as url:
            each = bytes_each(url, job)
        report.add(f"{engine}: one result", each / 1e3, "kB")
        report.add(f"{engine}: a year of nights on 1,000 hosts", each * A_YEAR / 1e9, "GB")


def bytes_each(url, job):
    now, sizes = datetime.now(UTC), []
    with opened(urls.parse(url)) as database:
        with database.writing() as db:
            host_epoch = offers.connect(db, simulated_hosts.hello(0), "127.0.0.1", now).host_epoch
        # The first also stores the names of the cases, which all hosts share.
        for count in (1, RESULTS):
            for _ in range(count):
                with database.writing() as db:
                    submit(db, submission(spec={"checks": ["correctness"]}), now)
                    key = offers.offer(db, host_epoch, AgentState(), now).key
                    sent = AttemptReport(key=key, attempt=job.attempts[0], cases=job.cases)
                    assert not reports.store_report(db, host_epoch.host_id, sent, now)
            with database.reading() as db:
                assert listing.get(db, key.job_id, now).cases == job.cases
                sizes.append(size_of(db))
    return (sizes[1] - sizes[0]) / RESULTS


def size_of(db):
    if db.dialect.name == "postgresql":
        return db.exec_driver_sql("SELECT pg_database_size(current_database())").scalar()
    query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
    return db.exec_driver_sql(query).scalar()
