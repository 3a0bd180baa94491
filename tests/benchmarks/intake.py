"""How many results a collector stores and analyses in a second, when a fleet reports at once."""

import asyncio
import time

from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub
from sqlalchemy import func, select

from apufleet_collector.analysis.baselines import RUNS_NEEDED
from apufleet_collector.db import schema, urls
from apufleet_collector.db.database import Database
from tests.benchmarks import engines
from tests.benchmarks.crowd import PATIENCE, Crowd, drive
from tests.benchmarks.figures import cpu_seconds
from tests.benchmarks.simulated_hosts import MEASUREMENTS, Timings
from tests.support.scripted_agent import submission

HOSTS = 200
# After those that give each series a baseline.
MEASURED_ROUNDS = 3


def run(fleet, report):
    for engine in engines.chosen():
        with engines.empty_database(engine, fleet.directory) as url:
            collector = fleet.collector("--db", url, name=engine, secure=True)
            database = Database(urls.parse(url))
            try:
                drive(measure(collector, database, engine, report))
            finally:
                collector.kill()
                database.close()


async def measure(collector, database, engine, report):
    async with Crowd(collector) as crowd:
        await crowd.grow_to(HOSTS)
        sent = series = 0
        for cases, least in ((8, 200), (MEASUREMENTS, None)):
            timings, label = Timings(cases), f"{engine}, {cases} timed cases:"
            rounds = [await one_round(crowd, timings) for _ in range(RUNS_NEEDED + MEASURED_ROUNDS)]
            whole, storing, cpu = map(sum, zip(*rounds[RUNS_NEEDED:], strict=True))
            count = HOSTS * MEASURED_ROUNDS
            report.add(f"{label} results stored", count / storing, "/s", at_least=least)
            report.add(f"{label} the collector's CPU time for each", 1000 * cpu / count, "ms")
            report.add(f"{label} jobs submitted, offered and stored", count / whole, "/s")
            sent, series = sent + HOSTS * len(rounds), HOSTS * cases
            with database.reading() as db:
                rows = select(func.count()).select_from
                assert db.scalar(rows(schema.measurements)) == sent * MEASUREMENTS
                judged = schema.series.c.baseline.is_not(None)
                assert db.scalar(rows(schema.series).where(judged)) == series
        wait = await longest_wait_while_locked(crowd, database)
        report.add(f"{engine}: slowest health check, database locked", wait, "ms", at_most=100)


async def one_round(crowd, timings):
    """Seconds for it all, seconds from the first report to the last ack, and CPU time in those."""
    began = time.monotonic()
    reports = await start_all(crowd, timings)
    pid = crowd.collector.process.pid
    first, used = time.monotonic(), cpu_seconds(pid)
    await asyncio.gather(*(agent.report(report) for agent, report in reports))
    return time.monotonic() - began, time.monotonic() - first, cpu_seconds(pid) - used


async def start_all(crowd, timings):
    await crowd.operator.SubmitJobs(submission(spec={"checks": ["benchmark"]}), timeout=PATIENCE)
    offers = await asyncio.gather(*(agent.accept() for agent in crowd.agents))
    return [
        (agent, timings.report(agent.number, key))
        for agent, (_, key) in zip(crowd.agents, offers, strict=True)
    ]


async def longest_wait_while_locked(crowd, database):
    """The event loop must go on answering while every report waits for the database."""
    reports, health, waits = await start_all(crowd, Timings(8)), HealthStub(crowd.channel), []
    with database.writing() as db:
        if database.shared:
            db.exec_driver_sql("LOCK TABLE measurements")
        stored = asyncio.gather(*(agent.report(report) for agent, report in reports))
        # The reports' arrival is work for the loop, which is not what this is about.
        await asyncio.sleep(0.5)
        for _ in range(50):
            began = time.monotonic()
            await health.Check(HealthCheckRequest(), timeout=PATIENCE)
            waits.append(1000 * (time.monotonic() - began))
            await asyncio.sleep(0.02)
        assert not stored.done()
    await stored
    return max(waits)
