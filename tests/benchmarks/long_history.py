"""A store of 1,000 hosts and millions of measurements, made faster than agents could send them."""

from datetime import UTC, datetime, timedelta

from sqlalchemy import Text, cast, func, insert, select, update

from apufleet_collector.analysis.baselines import CONFIRMING_RUNS, RUNS_NEEDED
from apufleet_collector.db.schema import attempts, case_rows, jobs, measurements
from apufleet_collector.dispatch import offers, reports
from apufleet_collector.jobs.submission import submit
from apufleet_collector.policy.eligibility import AgentState
from tests.benchmarks import simulated_hosts
from tests.support.scripted_agent import submission

HOSTS = 1000
# One host in so many becomes slow, which gives it an open finding.
SLOW = 10
_NIGHTS = RUNS_NEEDED + CONFIRMING_RUNS
_GROUP = 50


def begin(database):
    """The first nights go through dispatch and analysis, as an agent's reports do."""
    timings, now = simulated_hosts.Timings(8), datetime.now(UTC) - timedelta(days=_NIGHTS)
    with database.writing() as db:
        hellos = map(simulated_hosts.hello, range(HOSTS))
        host_epochs = [offers.connect(db, hello, "127.0.0.1", now).host_epoch for hello in hellos]
    for night in range(_NIGHTS):
        now += timedelta(days=1)
        with database.writing() as db:
            submit(db, submission(spec={"checks": ["benchmark"]}), now)
            made = offers.offers(
                db, [(host_epoch, AgentState()) for host_epoch in host_epochs], now
            )
        sent = [
            (
                host_epoch.host_id,
                timings.report(n, offer.key, slow=night >= RUNS_NEEDED and not n % SLOW),
            )
            for n, (host_epoch, offer) in enumerate(zip(host_epochs, made, strict=True))
        ]
        for start in range(0, HOSTS, _GROUP):
            with database.writing() as db:
                assert not any(reports.store_reports(db, sent[start : start + _GROUP], now))


def lengthen(database, wanted):
    """Copy whole nights in SQL until there are this many measurements."""
    nights = wanted // simulated_hosts.MEASUREMENTS // HOSTS
    with database.writing() as db:
        if database.shared:
            # Skips the foreign keys' checks, which would take most of the time.
            db.exec_driver_sql("SET LOCAL session_replication_role = replica")
        while left := nights * HOSTS - (stored := db.scalar(select(func.max(attempts.c.id)))):
            count = min(left, stored)
            ids = {"id": jobs.c.id + stored, "public_id": cast(jobs.c.id + stored, Text)}
            db.execute(update(jobs).where(jobs.c.submission_id > 0).values(submission_id=None))
            _copy(db, jobs.c.id, count, ids)
            ids = {"id": attempts.c.id + stored, "job_id": attempts.c.job_id + stored}
            _copy(db, attempts.c.id, count, ids)
            for key in (case_rows.c.attempt_id, measurements.c.attempt_id):
                _copy(db, key, count, {"attempt_id": key + stored})
        assert db.scalar(select(func.count()).select_from(measurements)) == wanted
    if database.shared:
        # As autovacuum would have done in all those nights.
        with database.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as db:
            db.exec_driver_sql("VACUUM ANALYZE")
            db.exec_driver_sql("CHECKPOINT")


def _copy(db, key, count, changed):
    columns = key.table.c
    rows = select(*(changed.get(column.name, column) for column in columns)).where(key <= count)
    db.execute(insert(key.table).from_select(columns.keys(), rows))
