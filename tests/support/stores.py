"""The collector's store, driven with no collector."""

from datetime import UTC, datetime, timedelta

from apufleet.v1.agent_pb2 import OfferReply
from apufleet.v1.fleet_pb2 import ApplySchedulesRequest, ListJobsRequest
from apufleet_collector.dispatch import offers, reports
from apufleet_collector.hosts import connections
from apufleet_collector.jobs import listing
from apufleet_collector.jobs.submission import submit
from apufleet_collector.policy.eligibility import AgentState
from apufleet_collector.schedules import definitions, scheduler
from tests.support.scripted_agent import hello, report, submission


class Store:
    """The store's functions, each in a transaction of its own, on a clock that the test moves."""

    def __init__(self, database):
        self.database = database
        self.statuses = {}
        self.now = datetime(2030, 1, 1, tzinfo=UTC)

    def wait(self, seconds):
        self.now += timedelta(seconds=seconds)

    def write(self, function, *arguments):
        with self.database.writing() as db:
            return function(db, *arguments, self.now)

    def read(self, function, *arguments):
        with self.database.reading() as db:
            return function(db, *arguments, self.now)

    def connect(self, name="halo", *, address="::1", **introduction):
        said = hello(name, **introduction)
        host_epoch, self.unwanted, _ = self.write(offers.connect, said, address)
        self.see(host_epoch)
        return host_epoch

    def see(self, host_epoch, connected=True, **status):
        self.statuses[host_epoch] = status = AgentState(**status)
        with self.database.writing() as db:
            return connections.record(
                db, {host_epoch: connections.Heartbeat(self.now, connected, status)}
            )

    def submit(self, *names, **options):
        return self.write(submit, submission(*names, **options))

    def offer(self, host_epoch):
        return self.write(offers.offer, host_epoch, self.statuses[host_epoch])

    def start(self, host_epoch):
        offer = self.offer(host_epoch)
        self.write(offers.answer, host_epoch, OfferReply(key=offer.key, accepted=True))
        return offer

    def report(self, host_epoch, key, *cases, **attempt):
        return self.write(reports.store_report, host_epoch.host_id, report(key, *cases, **attempt))

    def run(self, host_epoch, *cases, **attempt):
        """Start the next attempt and report it. Returns the job."""
        key = self.start(host_epoch).key
        assert not self.report(host_epoch, key, *cases, **attempt)
        return self.job(key.job_id)

    def sweep(self):
        for host_id in self.read(offers.due).overdue:
            self.write(offers.end_overdue, host_id)

    def apply(self, *wanted, **options):
        return self.write(definitions.apply, ApplySchedulesRequest(schedules=wanted, **options))

    def fire(self):
        while due := self.read(scheduler.due):
            for schedule_id in due:
                self.write(scheduler.fire, schedule_id)

    def live(self, seconds, *host_epochs):
        """Let time pass, in which only these hosts are heard from, and do a round of upkeep."""
        self.wait(seconds)
        for host_epoch in host_epochs:
            self.see(host_epoch, **vars(self.statuses[host_epoch]))
        self.fire()
        self.sweep()

    def jobs(self, **filters):
        """Oldest first."""
        return self.read(listing.page, ListJobsRequest(**filters)).jobs[::-1]

    def job(self, job_id):
        return self.read(listing.get, job_id)
