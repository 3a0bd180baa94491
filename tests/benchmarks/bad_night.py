"""A bad build reaches every host: all report at once, and then people and Prometheus ask."""

import asyncio
import contextlib
import functools
import random
import time

from apufleet.v1.agent_pb2 import AttemptProgress, AttemptReport
from apufleet.v1.comparison_pb2 import ListResultsRequest
from apufleet.v1.result_pb2 import VERDICT_FAIL, VERDICT_PASS
from tests.benchmarks import engines, simulated_hosts
from tests.benchmarks.crowd import PATIENCE, Crowd, drive, until
from tests.benchmarks.figures import cpu_seconds, peak_mebibytes
from tests.benchmarks.queries import is_served, milliseconds
from tests.chaos.proxy import Proxy
from tests.support import bad_build
from tests.support.scripted_agent import Operator, submission

FEW, MANY = 100, 1000
# Of the failing cases, so many pass on each host, and no two hosts are alike.
LUCKY = 10
EXPORTED = 30
# Prometheus's default. It waits 10 s for each.
SCRAPE_SECONDS = 60


def run(fleet, report):
    measure(bad_build.failing(fleet.directory), fleet, report)


def measure(job, fleet, report):
    """Reports in 0.1.0's form take about 12 GB of this process, until the collector reads them."""
    over_a_slow_link(job, fleet, report)
    for engine in engines.chosen():
        few, many = (night(job, fleet, report, engine, hosts) for hosts in (FEW, MANY))
        for name, cost in many.items():
            label = f"{engine}: {name}, {MANY:,} hosts over {FEW}"
            report.add(label, cost / few[name], "x", at_most=MANY // FEW)
        night(job, fleet, report, engine, MANY, first_release=True)


def over_a_slow_link(job, fleet, report):
    async def send(collector):
        async with Crowd(collector) as crowd:
            await crowd.grow_to(1)
            [agent] = crowd.agents
            await crowd.operator.SubmitJobs(submission(spec={"checks": ["correctness"]}))
            _, key = await agent.accept()
            began = time.monotonic()
            await agent.report(report_of(job, 0, key))
            report.add("one report over 400 kbit/s arrives in", time.monotonic() - began, "s")
            report.add("its connections", crowd.connections, at_most=1)

    collector = fleet.collector(name="slow-link", secure=True)
    with contextlib.closing(Proxy(collector.address, 400_000)) as link:
        collector.address = link.address
        drive(send(collector))
    collector.kill()


def night(job, fleet, report, engine, hosts, first_release=False):
    """Return what each part costs."""
    label = f"{engine}, {hosts:,}{' of 0.1.0' * first_release}:"
    (directory := fleet.directory / f"{engine}-{hosts}-{first_release}").mkdir()
    with engines.empty_database(engine, directory) as url:
        collector = fleet.collector("--db", url, name=directory.name, secure=True)
        try:
            costs = drive(report_and_ask(job, collector, report, label, hosts, first_release))
            report.add(
                f"{label} peak memory", peak_mebibytes(collector.process.pid), "MiB", at_most=600
            )
            return costs
        finally:
            collector.kill()


async def report_and_ask(job, collector, report, label, hosts, first_release):
    async with Crowd(collector) as crowd:
        await crowd.grow_to(hosts, first_release)
        request = submission(spec={"checks": ["correctness"]})
        await crowd.operator.SubmitJobs(request, timeout=PATIENCE)
        accepted = await asyncio.gather(*(agent.accept() for agent in crowd.agents))
        waiting = []
        for agent, (_, key) in zip(crowd.agents, accepted, strict=True):
            await agent.send(progress=AttemptProgress(key=key, progress={"tally": job.tally}))
            waiting.append(agent.requests(report_of(job, agent.number, key)))
        pid = collector.process.pid
        began, used = time.monotonic(), cpu_seconds(pid)
        delivered = asyncio.gather(
            *(agent.deliver(own, 1200) for agent, own in zip(crowd.agents, waiting, strict=True))
        )
        scrapes = [0.0]
        while not (await asyncio.wait([delivered], timeout=SCRAPE_SECONDS))[0]:
            asked = time.monotonic()
            await asyncio.to_thread(collector.metrics)
            scrapes.append(time.monotonic() - asked)
        await delivered
        costs = {"storing": cpu_seconds(pid) - used}
        report.add(f"{label} all stored", time.monotonic() - began, "s", at_most=600)
        report.add(f"{label} the slowest scrape meanwhile", max(scrapes), "s", at_most=10)
        await until(lambda: all(each.is_told_of_failure for each in crowd.agents), "the records")
        report.add(f"{label} hosts dropped", crowd.connections - hosts, at_most=0)
        if not first_release:
            costs |= await asyncio.to_thread(ask, job, collector, report, label, hosts)
        return costs


def report_of(job, number, key):
    sent = AttemptReport(key=key, attempt=job.attempts[0], cases=job.cases)
    sent.attempt.fingerprint.CopyFrom(simulated_hosts.hello(number).host.runtimes[0].fingerprint)
    for case in sent.cases:
        case.device = "gpu:0"
    failed = [case for case in sent.cases if case.verdict == VERDICT_FAIL]
    for case in random.Random(number).sample(failed, LUCKY):
        case.verdict, case.message = VERDICT_PASS, ""
        case.details.clear()
    return sent


def ask(job, collector, report, label, hosts):
    assert collector.metrics().count('health="failing",host=') >= hosts
    costs = {}
    for name, question in {
        "/metrics": collector.metrics,
        "the fleet page": functools.partial(is_served, collector, "/"),
        "apufleet status": lambda: collector.cli("status").returncode == 1,
        "apufleet findings": lambda: "hosts" in collector.cli("findings").stdout,
    }.items():
        costs[name] = milliseconds(question)
        report.add(f"{label} {name}", costs[name], "ms", at_most=1000)
    if hosts == FEW:
        export(job, collector, report, label)
    return costs


def export(job, collector, report, label):
    operator = Operator(collector)
    names = ",".join(map(simulated_hosts.name_of, range(EXPORTED)))

    def exported(*patterns):
        request, count = ListResultsRequest(host=names, cases=patterns), 0
        while True:
            page = operator.stub.ListResults(request)
            count, request.page_token = count + len(page.results), page.next_page_token
            if not request.page_token:
                return count

    one = job.cases[len(job.cases) // 2].id
    for patterns in ([one], ["numerics/matmul/*"], []):
        what = f"export of {exported(*patterns):,} cases in {EXPORTED} results"
        report.add(f"{label} {what}", milliseconds(functools.partial(exported, *patterns)), "ms")
    operator.close()
