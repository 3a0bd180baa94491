"""The disk space of a real `correctness` result, with its job, attempt and indexes."""

from datetime import UTC, datetime

from apufleet import report_parts
from apufleet.v1.agent_pb2 import AttemptReport
from apufleet.v1.job_pb2 import Job
from apufleet_collector.db import urls
from apufleet_collector.db.database import opened
from apufleet_collector.dispatch import offers, reports
from apufleet_collector.jobs import listing
from apufleet_collector.jobs.submission import submit
from apufleet_collector.policy.eligibility import AgentState
from tests.benchmarks import engines, simulated_hosts
from tests.support import bad_build
from tests.support.scripted_agent import submission

RESULTS = 100
# Nightly runs on 1,000 hosts.
A_YEAR = 365 * 1000


def run(fleet, report):
    measure(bad_build.passing(fleet.directory), bad_build.failing(fleet.directory), fleet, report)


def measure(passing, failing, fleet, report):
    report.add("cases", len(passing.cases))
    report.add("measurements", sum(len(case.measurements) for case in passing.cases))
    tracebacks = [
        case.details["traceback"] for case in failing.cases if "traceback" in case.details
    ]
    report.add("on a bad build: cases with an exception", len(tracebacks))
    report.add("on a bad build: distinct tracebacks", len(set(tracebacks)))
    whole = AttemptReport(cases=failing.cases)
    report.add("on a bad build: the report", whole.ByteSize() / 1e3, "kB")
    report.add("on a bad build: on the wire", len(report_parts.pack(whole)) / 1e3, "kB")
    for engine in engines.chosen():
        sizes = []
        for name, job in (("passing", passing), ("failing", failing)):
            (directory := fleet.directory / engine / name).mkdir(parents=True)
            with engines.empty_database(engine, directory) as url:
                sizes.append(bytes_each(url, job))
        report.add(f"{engine}: one result", sizes[0] / 1e3, "kB")
        report.add(f"{engine}: a year of nights on 1,000 hosts", sizes[0] * A_YEAR / 1e9, "GB")
        report.add(f"{engine}: one of a bad build, with its finding", sizes[1] / 1e3, "kB")
        report.add(f"{engine}: that over a passing one", sizes[1] / sizes[0], "x", at_most=4)


def bytes_each(url, job):
    """Each result is on a host of its own, so a failing one opens a finding."""
    now, sizes = datetime.now(UTC), []
    with opened(urls.parse(url)) as database:
        with database.writing() as db:
            hosts = [
                offers.connect(db, simulated_hosts.hello(number), "127.0.0.1", now).host_epoch
                for number in range(1 + RESULTS)
            ]
        # The first also stores the names of the cases, which all hosts share.
        for numbers in (range(1), range(1, 1 + RESULTS)):
            for number in numbers:
                with database.writing() as db:
                    name = simulated_hosts.name_of(number)
                    submit(db, submission(name, spec={"checks": ["correctness"]}), now)
                    key = offers.offer(db, hosts[number], AgentState(), now).key
                    sent = AttemptReport(key=key, attempt=job.attempts[0], cases=job.cases)
                    assert not reports.store_report(db, hosts[number].host_id, sent, now)
            with database.reading() as db:
                assert listing.get(db, key.job_id, now).cases == kept(job)
                sizes.append(size_of(db))
    return (sizes[1] - sizes[0]) / RESULTS


def kept(job):
    cases = Job(cases=job.cases).cases
    for case in cases:
        # Only a report has these.
        case.brief = case.off_device = False
    return cases


def size_of(db):
    if db.dialect.name == "postgresql":
        return db.exec_driver_sql("SELECT pg_database_size(current_database())").scalar()
    query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
    return db.exec_driver_sql(query).scalar()
