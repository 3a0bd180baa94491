"""The collector's /metrics, read from the database at each scrape."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from apufleet import __version__
from apufleet.errors import Unavailable
from apufleet.names import Address
from apufleet_collector.store import hosts, jobs
from apufleet_collector.store.database import Database


class FleetMetrics(Collector):
    def __init__(self, database: Database) -> None:
        self._database = database

    def collect(self) -> Iterator[Metric]:
        yield _gauge(
            "apufleet_collector_info", "The collector's version.", "version", {__version__: 1}
        )
        up = GaugeMetricFamily("apufleet_database_up", "Whether the database could be read.")
        try:
            with self._database.reading() as db:
                online, offline = hosts.count(db, datetime.now(UTC))
                unfinished = jobs.count_unfinished(db)
        except Unavailable:
            up.add_metric([], 0)
            yield up
            return
        up.add_metric([], 1)
        yield up
        presence = {"online": online, "offline": offline}
        yield _gauge("apufleet_hosts", "Hosts whose agent has ever connected.", "state", presence)
        yield _gauge("apufleet_jobs", "Jobs that have not ended.", "state", unfinished)


@contextmanager
def served(address: Address, database: Database) -> Iterator[Address]:
    """Serve from threads of its own. Gives the address with its real port."""
    registry = CollectorRegistry()
    registry.register(FleetMetrics(database))
    try:
        server, _ = start_http_server(address.port, address.host, registry)
    except OSError as error:
        raise Unavailable(
            f"cannot serve metrics on {address}: {error.strerror}; choose another --http"
        ) from None
    try:
        yield address._replace(port=server.server_port)
    finally:
        server.shutdown()
        server.server_close()


def _gauge(name: str, meaning: str, label: str, values: dict[str, int]) -> Metric:
    family = GaugeMetricFamily(name, meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
