"""What operators and Prometheus ask of a store that holds a million measurements."""

import functools
import gc
import time
from datetime import UTC, datetime
from statistics import median

from apufleet.v1.finding_pb2 import ListFindingsRequest
from apufleet.v1.fleet_pb2 import ListHostsRequest, ListJobsRequest
from apufleet.v1.history_pb2 import ListSeriesRequest
from apufleet_collector.db import urls
from apufleet_collector.db.database import Database, opened
from apufleet_collector.findings import triage
from apufleet_collector.views import fleet, health
from tests.benchmarks import engines, long_history
from tests.benchmarks.long_history import HOSTS, SLOW
from tests.benchmarks.simulated_hosts import name_of
from tests.support.scripted_agent import Operator

REPEATS = 9


def run(fleet, report, millions=1, limit=100):
    for engine in engines.chosen():
        with engines.empty_database(engine, fleet.directory) as url:
            with opened(urls.parse(url)) as database:
                long_history.begin(database)
                long_history.lengthen(database, millions * 1_000_000)
            collector = fleet.collector("--db", url, name=engine, secure=True)
            operator, database = Operator(collector), Database(urls.parse(url))
            label = f"{engine}, {millions} million:"
            for name, ask in (calls(operator.stub) | page_queries(database)).items():
                report.add(f"{label} {name}", milliseconds(ask), "ms", at_most=limit)
            assert collector.metrics().count("apufleet_benchmark_value{") == 8 * HOSTS
            report.add(f"{label} /metrics", milliseconds(collector.metrics), "ms", at_most=1000)
            for name, path in {"fleet": "/", "host": f"/hosts/{name_of(0)}"}.items():
                whole = milliseconds(functools.partial(is_served, collector, path))
                report.add(f"{label} the {name} page, whole, over HTTPS", whole, "ms")
            operator.close()
            database.close()
            collector.kill()


def is_served(collector, path):
    return collector.get(path)[0] == 200


def calls(stub):
    """Over gRPC, with the default size of a page."""
    host = name_of(HOSTS // 2)
    return {
        "jobs": lambda: stub.ListJobs(ListJobsRequest()).jobs,
        "jobs of a host": lambda: stub.ListJobs(ListJobsRequest(host=host)).jobs,
        "jobs that failed, of which none did": lambda: (
            not stub.ListJobs(ListJobsRequest(verdicts=["VERDICT_FAIL"])).jobs
        ),
        "history of a host": lambda: stub.ListSeries(ListSeriesRequest(host=host)).series,
        "history of a case": lambda: (
            stub.ListSeries(ListSeriesRequest(cases=["matmul/bf16/4096"])).series
        ),
        "findings": lambda: len(stub.ListFindings(ListFindingsRequest()).findings) == HOSTS // SLOW,
    }


def page_queries(database):
    """The fleet page's, for all hosts."""

    def reading(work, count):
        def ask():
            with database.reading() as db:
                return len(work(db, datetime.now(UTC))) >= count

        return ask

    everyone = ListHostsRequest(page_size=HOSTS)
    return {
        "every verdict": reading(lambda db, _: fleet.verdicts(db), 4 * HOSTS),
        "every host, in brief": reading(fleet.read, HOSTS),
        "every host, in full": reading(
            lambda db, now: health.host_page(db, everyone, now).hosts, HOSTS
        ),
        "every host's health": reading(health.of_hosts, HOSTS),
        "every slowed check": reading(lambda db, _: fleet.slowed(db), HOSTS // SLOW),
        "every open finding": reading(triage.unended, HOSTS // SLOW),
    }


def milliseconds(ask):
    """The median time. An answer is false if it is not the expected one."""
    # As the collector does, or a collection would pass over all that made the history.
    gc.freeze()
    times = []
    for _ in range(REPEATS):
        began = time.perf_counter()
        assert ask()
        times.append(1000 * (time.perf_counter() - began))
    return median(times)
