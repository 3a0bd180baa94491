"""How many messages one cause makes on 1,000 hosts, and how soon, beside a receiver that hangs."""

import asyncio
import threading
import time

from apufleet.v1.fleet_pb2 import CordonHostsRequest
from apufleet.v1.result_pb2 import VERDICT_FAIL
from tests.benchmarks import engines
from tests.benchmarks.crowd import Crowd, drive, until
from tests.benchmarks.intake import start_all
from tests.benchmarks.simulated_hosts import Timings
from tests.support.receivers import Webhook

HOSTS = 1000
# Whether a round's results are wrong, and the title of its message. The second is the next night.
ROUNDS = (
    (True, f"{HOSTS:,} hosts are failing matmul"),
    (True, ""),
    (False, f"{HOSTS:,} hosts are no longer failing matmul"),
)


def run(fleet, report):
    for engine in engines.chosen():
        hanging, hook = hooks = Webhook(), Webhook()
        hanging.answering.clear()
        for each in hooks:
            threading.Thread(target=each.serve_forever, daemon=True).start()
        with engines.empty_database(engine, fleet.directory) as url:
            receivers = [f"--notify={each.url}" for each in hooks]
            collector = fleet.collector("--db", url, *receivers, name=engine, secure=True)
            try:
                drive(measure(collector, hook, engine, report))
            finally:
                collector.kill()
                hanging.answering.set()
                for each in hooks:
                    each.shutdown()


async def measure(collector, hook, engine, report):
    async with Crowd(collector) as crowd:
        await crowd.grow_to(HOSTS)
        # Otherwise one host would be offered the search for a workaround in place of its job.
        await crowd.operator.CordonHosts(CordonHostsRequest(hosts={"all": True}, cordoned=True))
        for wrong, title in ROUNDS:
            reports = await start_all(crowd, Timings(8))
            for _, each in reports if wrong else ():
                each.cases[0].verdict, each.cases[0].message = VERDICT_FAIL, "12 elements are wrong"
            await asyncio.gather(*(agent.report(each) for agent, each in reports))
            if title:
                stored = time.monotonic()
                await until(lambda title=title: title in hook.titles, title)
                what = "failure" if wrong else "recovery"
                report.add(f"{engine}: last {what} to its message", time.monotonic() - stored, "s")
    report.add(f"{engine}: messages for both", len(hook.got), at_most=2)
