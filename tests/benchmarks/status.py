"""`apufleet status` from its start to its exit, for 1,000 hosts of every health."""

import json
import sys
from datetime import UTC, datetime, timedelta

from google.protobuf import json_format

from apufleet.v1.agent_pb2 import AttemptReport
from apufleet.v1.job_pb2 import Job
from apufleet.v1.result_pb2 import VERDICT_FAIL, VERDICT_PASS
from apufleet_collector.db import urls
from apufleet_collector.db.database import opened
from apufleet_collector.dispatch import offers, reports
from apufleet_collector.jobs.submission import submit
from apufleet_collector.policy.eligibility import AgentState
from tests.benchmarks import engines, long_history, simulated_hosts
from tests.benchmarks.long_history import HOSTS
from tests.benchmarks.queries import milliseconds
from tests.support import fleet as commands
from tests.support.programs import ROOT
from tests.support.scripted_agent import submission

# Of each 20 hosts, which is which. Two others are slow.
FAILING, UNTESTED, STALE = 1, 2, 3
COUNTS = {"failing": 50, "untested": 50, "stale": 50, "degraded": 100, "healthy": 750}


def run(fleet, report):
    options = ["--python", sys.executable, "--device", "cpu", "--state-dir", fleet.directory]
    done = commands.run("apufleet-agent", "run", "correctness", "--json", *options, timeout=900)
    assert done.returncode == 0, done.stderr
    job = json_format.Parse(done.stdout, Job())
    # The other passes add only a bit each to what health reads, and take minutes to store.
    kept = [case for case in job.cases if case.brief or case.verdict != VERDICT_PASS]
    job = Job(attempts=job.attempts, cases=kept)
    for case in job.cases:
        case.device = "gpu:0"
    for engine in engines.chosen():
        with engines.empty_database(engine, fleet.directory) as url:
            with opened(urls.parse(url)) as database:
                long_history.begin(database)
                for number in range(HOSTS):
                    if number % 20 != UNTESTED:
                        store(database, number, job)
            collector = fleet.collector("--db", url, name=engine, secure=True)
            measure(collector, engine, report)
            collector.kill()


def store(database, number, job):
    now = datetime.now(UTC) - timedelta(days=10 if number % 20 == STALE else 0)
    hello = simulated_hosts.hello(number)
    with database.writing() as db:
        host_epoch = offers.connect(db, hello, "127.0.0.1", now).host_epoch
        submit(db, submission(hello.host.name, spec={"checks": ["correctness"]}), now)
        key = offers.offer(db, host_epoch, AgentState(), now).key
        sent = AttemptReport(key=key, attempt=job.attempts[0], cases=job.cases)
        sent.attempt.fingerprint.CopyFrom(hello.host.runtimes[0].fingerprint)
        if number % 20 == FAILING:
            for case in sent.cases[number % len(sent.cases) :][:5]:
                case.verdict, case.message = VERDICT_FAIL, "12 elements are wrong"
        assert not reports.store_report(db, host_epoch.host_id, sent, now)


def measure(collector, engine, report):
    assert collector.cli("schedules", "apply", ROOT / "deploy/schedules.toml").returncode == 0
    found = json.loads(collector.cli("status", "--json").stdout)
    assert {health: found[health] for health in COUNTS} == COUNTS, found["groups"]
    whole = milliseconds(lambda: collector.cli("status").returncode == 1)
    report.add(f"{engine}: apufleet status", whole, "ms", at_most=1000)
    with collector.client() as client:
        report.add(f"{engine}: of which GetStatus", milliseconds(client.status), "ms")
    listed = milliseconds(lambda: collector.cli("hosts").stdout.count("\n") == HOSTS + 1)
    report.add(f"{engine}: apufleet hosts", listed, "ms")
