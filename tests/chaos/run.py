"""One chaos run: a steady supply of jobs, faults three at a time, and then time to settle."""

import itertools
import random
import re
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from apufleet import Client
from apufleet.errors import Conflict, NotFound, Unavailable
from apufleet.v1.health_pb2 import HEALTH_FAILING
from apufleet.v1.schedule_pb2 import Schedule
from tests.chaos import faults
from tests.chaos.diary_check import CASES
from tests.chaos.faults import within
from tests.support import hurried

_AT_ONCE = 3
_QUEUE = 3
_SETTLE_SECONDS = 90
# After so many faults comes a calm, in which every host must finish a job within so many seconds.
_ROUND, _CALM_SECONDS = 25, 30
_SHARE_LONG = 1 / 3


def plan(seed, engine):
    """Faults without end, each with its own dice. The first round has one of each kind."""
    chance = random.Random(f"{seed} {engine}")
    kinds = [k for k in faults.WEIGHTS if engine != "sqlite" or k not in faults.NEED_POSTGRESQL]
    deck = kinds
    while True:
        for kind in chance.sample(deck, len(deck)):
            own = faults.Chance(chance.getrandbits(64))
            own.is_long = chance.random() < _SHARE_LONG
            yield kind, own
        deck = [kind for kind in kinds for _ in range(faults.WEIGHTS[kind])]


class Run:
    def __init__(self, rig, seed):
        self.struck = Counter()
        self.long = []
        self._rig = rig
        self._seed = seed
        self._calm = threading.Event()
        self._clients = [
            Client(each.daemon.address, token=each.daemon.admin_token, timeout=10)
            for each in rig.collectors
        ]
        self._turns = itertools.cycle(self._clients)

    def play(self, count, deadline):
        planned = plan(self._seed, self._rig.engine)
        # It selects no host, and only shows that ticks go on.
        ticking = Schedule(name="ticks", every={"seconds": 1}, labels={"no": "host"})
        ticking.spec.checks.append("site")
        self._ask(lambda client: client.apply_schedules([ticking]))
        # The planned failures get searches for a workaround, which a cordon keeps waiting.
        self._ask(lambda client: client.cordon(all=True))
        with ThreadPoolExecutor(1) as operator, ThreadPoolExecutor(_AT_ONCE) as lanes:
            supply = operator.submit(self._supply_jobs)
            try:
                while (left := count - self.struck.total()) and time.monotonic() < deadline:
                    batch = list(itertools.islice(planned, min(left, _ROUND)))
                    done = lanes.map(lambda each: self._strike(*each, deadline), batch)
                    for name in filter(None, done):
                        self.struck[name] += 1
                        if self.struck.total() % 50 == 0:
                            print(f"{self._rig.engine}: {self.struck.total()} faults", flush=True)
                    self._expect_work()
            finally:
                self._calm.set()
            supply.result()
            # Still inside, since PostgreSQL ends with the thread that last started it.
            self._settle()

    def _strike(self, kind, chance, deadline):
        if time.monotonic() > deadline:
            return None
        # Faults in a fleet that is doing nothing would prove little.
        written = lambda: sum(host.diary_size for host in self._rig.hosts)  # noqa: E731
        before = written()
        within(10, lambda: written() > before)
        time.sleep(chance.uniform(0, 0.15))
        for _ in range(3):
            try:
                if kind(self._rig, chance) is not False:
                    self.long += [kind] * chance.was_long
                    return kind.__name__.replace("_", " ")
            except ProcessLookupError:
                continue
        return None

    def _expect_work(self):
        def state():
            finished = {"states": ["finished"], "limit": 1}
            found = {
                host.name: self._ask(
                    lambda client, host=host: [
                        job.id for job in client.jobs(host=host.name, **finished)
                    ]
                )
                for host in self._rig.hosts
            }
            [ticks] = self._ask(lambda client: list(client.schedules()))
            return found | {"the schedule": ticks.last_time.seconds}

        def still():
            time.sleep(0.2)
            found = [name for name, value in state().items() if value == before[name]]
            return found + [c.name for c in self._rig.collectors if not _is_well(c.daemon)]

        before = state()
        if not within(_CALM_SECONDS, lambda: not still()):
            self._rig.evidence.wedged += [
                f"{it}, after {self.struck.total()} faults" for it in still()
            ]
        for host in self._rig.hosts:
            host.clear_refused()

    def _expect_no_blame(self):
        """A pass ends the planned failures, and nothing else may stand against a host."""
        for number, host in enumerate(self._rig.hosts, start=1):
            self._submit(host.name, 10**6 * 4 * CASES * number + CASES)
        self._wait_until_done()

        def reasons():
            time.sleep(0.2)
            return [
                f"{host.name}: {each.cause}: {each.detail}"
                for host in self._ask(lambda client: list(client.hosts()))
                for each in host.health_reasons
                if each.health == HEALTH_FAILING or each.kind == "shared_name"
            ]

        within(_CALM_SECONDS, lambda: not reasons())
        self._rig.evidence.blamed += reasons()

    def _ask(self, question):
        """Any collector that answers, as an operator's script would."""
        give_up = time.monotonic() + _SETTLE_SECONDS
        while True:
            try:
                return question(next(self._turns))
            except Unavailable:
                if time.monotonic() > give_up:
                    raise
                time.sleep(0.1)

    def _jobs(self, **filters):
        found = self._ask(lambda client: list(client.jobs(**filters)))
        return [job for job in found if not job.spec.HasField("follow_up")]

    def _supply_jobs(self):
        seeds, chance = itertools.count(), random.Random(self._seed)
        while not self._calm.wait(0.5):
            queued = Counter(job.host for job in self._jobs(states=["queued"]))
            for host in self._ask(lambda client: list(client.hosts())):
                for _ in range(_QUEUE - queued[host.name]):
                    self._submit(host.name, next(seeds))
                if host.running_job_id and chance.random() < 0.03:
                    self._cancel(host.running_job_id)

    def _submit(self, host, seed):
        options = {
            "hosts": host,
            "seed": seed,
            "now": True,
            "timeout": hurried.JOB_TIMEOUT,
            "request_id": f"chaos-{seed}",
        }
        [job] = self._ask(lambda client: client.submit("site", **options))
        self._rig.evidence.acknowledged[seed] = job.id

    def _cancel(self, job_id):
        try:
            job = self._ask(lambda client: client.cancel(job_id))
        except (Conflict, NotFound):
            return
        self._rig.evidence.cancelled.add(job.spec.seed)

    def _wait_until_done(self):
        def is_done():
            time.sleep(0.2)
            waiting = self._jobs(states=["queued", "running"])
            return not waiting and not any(host.journals() for host in self._rig.hosts)

        within(_SETTLE_SECONDS, is_done)

    def _settle(self):
        rig, evidence = self._rig, self._rig.evidence
        self._wait_until_done()
        self._expect_no_blame()
        for job in self._jobs():
            evidence.jobs.append(self._ask(lambda client, job=job: client.job(job)))
        for client in self._clients:
            client.close()
        for host in rig.hosts:
            host.terminate()
            host.expect_gone(host.workers(), "at the end")
            log = host.daemon.log_path.read_text(errors="replace")
            evidence.repeated.update(re.findall(r"keeps failing on report (\w+)-", log))
            evidence.diary += host.diary()
            host.clear_refused()
            left = (host.daemon.state_dir / "spool").iterdir()
            evidence.mishaps += [f"{host.name} is left with {path.name}" for path in left]
        for service in rig.collectors:
            service.terminate()
        for service in (*rig.hosts, *rig.collectors):
            if "Traceback" in service.daemon.log_path.read_text(errors="replace"):
                evidence.mishaps.append(f"{service.daemon.log_path} has a traceback")


def _is_well(collector):
    try:
        return collector.get("/healthz")[0] == 200
    except OSError:
        return False
