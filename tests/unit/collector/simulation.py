"""A fleet's days and nights, a quarter of an hour at a time, against the real store.

The hosts keep the agent's side of the contract. What they see is judged from their own record and
from zoneinfo, never by the code under test.
"""

import random
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

from sqlalchemy import select, text, update

from apufleet.v1.agent_pb2 import OfferReply
from apufleet.v1.fleet_pb2 import ApplySchedulesRequest
from apufleet_collector.db.schema import hosts, jobs
from apufleet_collector.dispatch import offers, reports
from apufleet_collector.hosts import connections
from apufleet_collector.policy.eligibility import AgentState
from apufleet_collector.schedules import definitions, scheduler
from tests.support.scripted_agent import case, hello, report, schedule

STEP = timedelta(minutes=15)
STEPS_A_DAY = 96
# Each takes one step.
CASES = ("probe/a", "matmul/b")
IDLE = AgentState(state="idle")
BUSY = AgentState(state="busy", state_reason="a user is at work", wait_reason="busy")
KINDS = ("steady", "steady", "office", "gaps", "absent", "flaky", "swamped", "steady")
_WEEK = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")


@dataclass
class Site:
    """Hosts that share a schedule. It ticks at 02:30, which summer time skips or repeats."""

    name: str
    zone: str
    size: int
    max_hosts: int
    # The window opens from this day of the week to Sunday. Monday is 0.
    first_day: int
    # The date of the latest tick.
    day: date = date.min
    longest_wait: int = 0

    def schedule(self):
        return schedule(
            self.name,
            labels={"site": self.name},
            cron="30 2 * * *",
            time_zone=self.zone,
            windows=[f"{_WEEK[self.first_day]}-Sun 22:00-06:00"],
            max_hosts=self.max_hosts,
        )

    def advance(self, now):
        self.local = now.astimezone(ZoneInfo(self.zone))
        wall = self.local.replace(tzinfo=None)
        self.day = max(self.day, (wall - timedelta(hours=2.5)).date())
        since_opening = wall - timedelta(hours=22)
        self.open = since_opening.hour < 8 and since_opening.weekday() >= self.first_day

    @property
    def patience(self):
        """In steps of usable idle time: twice what it takes to serve each host once."""
        return 2 * len(CASES) * -(-self.size // self.max_hosts) + 2 * len(CASES)


@dataclass
class Host:
    name: str
    site: Site
    kind: str
    host_epoch: connections.HostEpoch | None = None
    said: AgentState | None = None
    busy: bool = False
    away_steps: int = 0
    offer: object = None
    stop_at: datetime | None = None
    done: list = field(default_factory=list)
    spool: object = None
    # The date of the latest tick when it last completed a suite.
    served_on: date = date.min
    # Idle steps inside the window since the tick after that.
    unserved: int = 0


class Simulation:
    def __init__(self, database, sites, start, outages=()):
        """Outages of the collector are pairs of days from the start."""
        self.database, self.sites, self.now = database, sites, start
        self.outages = [(start + timedelta(a), start + timedelta(b)) for a, b in outages]
        self.random = random.Random(1151)
        self.hosts = [
            Host(f"{site.name}-{number:03}", site, KINDS[number % len(KINDS)])
            for site in sites
            for number in range(site.size)
        ]
        self.violations = defaultdict(list)
        self.seen = Counter()
        self.completed = Counter()
        self._ran = set()
        self._ticks = Counter()
        self._ticks_due = set()
        self._newest = 0

    def run(self, days, until=None):
        """Stops early once the rule `until` is broken."""
        with self.database.writing() as db:
            wanted = [site.schedule() for site in self.sites]
            definitions.apply(db, ApplySchedulesRequest(schedules=wanted), self.now)
        for site in self.sites:
            site.advance(self.now)
        first_days = {site.name: site.day for site in self.sites}
        for host in self.hosts:
            host.served_on = host.site.day
        for _ in range(days * STEPS_A_DAY):
            self._step()
            self.now += STEP
            if until in self.violations:
                return self
        for host in self.hosts:
            due = {day for name, day in self._ticks_due if name == host.name}
            for day in due - {first_days[host.site.name]}:
                self._check("missed tick", self._ticks[host.name, day], host)
        return self

    def _check(self, rule, holds, host):
        if not holds:
            self.violations[rule].append(f"{host.name} at {self.now}")

    def _step(self):
        for site in self.sites:
            site.advance(self.now)
        for host in self.hosts:
            self._live(host)
        up = not any(start <= self.now < end for start, end in self.outages)
        with self.database.writing() as db:
            if up:
                self._collect(db)
            elif any(host.host_epoch for host in self.hosts):
                connections.disconnect_all(db)
                for host in self.hosts:
                    host.host_epoch = None
        running = Counter(host.site.name for host in self.hosts if host.offer)
        for host in self.hosts:
            site = host.site
            if host.offer:
                self._check("outside the window", site.open, host)
                self._check("over max_hosts", running[site.name] <= site.max_hosts, host)
            usable = bool(host.host_epoch and site.open and not host.busy)
            host.unserved += usable and host.served_on < site.day
            self._check("starved", host.unserved <= site.patience, host)
            site.longest_wait = max(site.longest_wait, host.unserved)
        self.seen["full"] += sum(running[site.name] == site.max_hosts for site in self.sites)

    def _live(self, host):
        """What happens on the host, with or without a collector."""
        chance = self.random.random()
        match host.kind:
            case "office":
                host.busy = host.site.local.hour >= 8 or host.site.local.hour < 1
            case "gaps":
                # Never idle for two steps together, so no suite fits in one gap.
                host.busy = not host.busy or chance < 0.5
            case "swamped":
                host.busy = True
            case "absent" if not host.away_steps and chance < 0.002:
                host.away_steps = self.random.randrange(STEPS_A_DAY, 8 * STEPS_A_DAY)
            case "flaky" if not host.away_steps and chance < (0.3 if host.offer else 0.003):
                host.away_steps = self.random.randrange(2, 16)
        host.away_steps = max(host.away_steps - 1, 0)
        if offer := host.offer:
            earlier = {each.id for each in offer.finished}
            name, *rest = [name for name in CASES if name not in earlier | set(host.done)]
            self._check("double run", (offer.key.job_id, name) not in self._ran, host)
            self._ran.add((offer.key.job_id, name))
            host.done.append(name)
            if not rest:
                host.unserved, host.served_on = 0, host.site.day
                self.completed[host.name] += 1
                self._end(host, "completed")
            elif host.busy or (host.stop_at and self.now >= host.stop_at):
                self._end(host, "yielded")

    def _end(self, host, outcome):
        self.seen[outcome] += 1
        host.spool = report(host.offer.key, *map(case, host.done), outcome=outcome)
        host.offer, host.done = None, []

    def _collect(self, db):
        """What links and a round of upkeep do, in the same order."""
        heartbeats, woken = {}, []
        for host in self.hosts:
            status = BUSY if host.busy else IDLE
            if host.away_steps:
                if host.host_epoch:
                    heartbeats[host.host_epoch] = connections.Heartbeat(
                        self.now - STEP, False, status
                    )
                    host.host_epoch = None
                continue
            if not host.host_epoch:
                keys = [each.key for each in (host.offer, host.spool) if each]
                greeting = hello(host.name, labels={"site": host.site.name}, attempts=keys)
                host.host_epoch, host.said = (
                    offers.connect(db, greeting, "::1", self.now).host_epoch,
                    None,
                )
            if host.spool:
                assert not reports.store_report(db, host.host_epoch.host_id, host.spool, self.now)
                host.spool = None
            if status != host.said:
                host.said = status
                heartbeats[host.host_epoch] = connections.Heartbeat(self.now, True, status)
                woken.append(host)
        if heartbeats:
            connections.record(db, heartbeats)
        # The heartbeats, in one statement, which halves the cost of the month.
        db.execute(update(hosts).where(hosts.c.connected), {"last_seen_at": self.now})
        # Twice, as two collectors would.
        for schedule_id in [*scheduler.due(db, self.now)] * 2:
            scheduler.fire(db, schedule_id, self.now)
        due = offers.due(db, self.now)
        for host_id in due.overdue:
            offers.end_overdue(db, host_id, self.now)
        self._count_jobs(db)
        by_id = {host.host_epoch.host_id: host for host in self.hosts if host.host_epoch}
        # A few that changed ask out of turn, before the round wakes the rightful ones.
        woken = self.random.sample(woken, min(len(woken), 1))
        for host in woken + [by_id[host_id] for host_id in due.offers]:
            self._ask(db, host)

    def _ask(self, db, host):
        if not (offer := offers.offer(db, host.host_epoch, host.said, self.now)):
            return
        self._check("start on a busy host", not host.busy, host)
        self._check("double run", not host.offer, host)
        accepted = self.random.random() > 0.01
        offers.answer(db, host.host_epoch, OfferReply(key=offer.key, accepted=accepted), self.now)
        self.seen["started" if accepted else "declined"] += 1
        if accepted:
            host.offer = offer
            host.stop_at = self.now + offer.window.ToTimedelta() if offer.window.seconds else None

    def _count_jobs(self, db):
        made = select(jobs.c.id, hosts.c.name).join_from(jobs, hosts)
        for job_id, name in db.execute(made.where(jobs.c.id > self._newest)).all():
            host = next(host for host in self.hosts if host.name == name)
            self._newest = max(self._newest, job_id)
            self._ticks[name, host.site.day] += 1
            self._check("two jobs for a tick", self._ticks[name, host.site.day] == 1, host)
        # Nothing is ever part done on a swamped host, so each tick must give it a job.
        self._ticks_due |= {(h.name, h.site.day) for h in self.hosts if h.kind == "swamped"}


def assert_all_were_served(fleet, times):
    """No rule was broken in a finished simulation, which met each obstacle over `times` times."""
    print(dict(fleet.seen), [(site.name, site.longest_wait, site.patience) for site in fleet.sites])

    assert {rule: cases[:3] for rule, cases in fleet.violations.items()} == {}
    for host in fleet.hosts:
        assert bool(fleet.completed[host.name]) == (host.kind != "swamped"), host.name
    assert min(fleet.seen[kind] for kind in ("yielded", "declined", "full")) > times
    with fleet.database.reading() as db:
        reasons = db.scalars(text("SELECT reason FROM jobs WHERE state = 'expired'")).all()
        verdicts = db.scalars(text("SELECT verdict FROM jobs WHERE state = 'finished'")).all()
    for cause in ("is offline", "is busy: a user is at work", "outside the window", "max_hosts"):
        assert any(cause in reason for reason in reasons), cause
    assert set(verdicts) == {"pass"}


def march(day):
    """Berlin's summer time starts on 31 March 2030, and Sydney's ends on 7 April."""
    return datetime(2030, 3, day, 12, tzinfo=UTC)
