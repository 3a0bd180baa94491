"""One host as both sides know it: the collector's real store, and the agent's real record."""

import msgspec

from apufleet import specs
from apufleet.policy.health import name_of
from apufleet.stacks import build_of
from apufleet.v1.agent_pb2 import AttemptKey
from apufleet.v1.check_pb2 import Catalogue
from apufleet_agent.health.faults import Faults
from apufleet_agent.health.own_record import OwnRecord
from apufleet_agent.health.state import RuntimeStatus, SavedState
from apufleet_agent.telemetry.incidents import Incident
from apufleet_collector.db import columns
from apufleet_collector.dispatch import offers, reports
from apufleet_collector.views import health, health_records
from tests.support import scripted_agent
from tests.support.scripted_agent import LLAMA, hello, report

BASIC = ("probe/kernel", "numerics/add", "numerics/sum")
# In the order in which they run.
CASES = (*BASIC, "numerics/deep", "matmul/square")
_NAMES = ["probe", "numerics", "matmul"]
# What `quick` and `correctness` run in llama.cpp.
LLAMA_CASES = ("probe/device", "llm/dense")
CATALOGUE = Catalogue(
    checks=[{"name": "probe"}, {"name": "numerics"}, scripted_agent.CATALOGUE.checks[1]],
    suites=[
        {"name": "quick", "checks": _NAMES, "brief": True},
        {"name": "correctness", "checks": _NAMES[:2]},
    ],
    variables=scripted_agent.CATALOGUE.variables,
)
MIXED = Catalogue(
    checks=[scripted_agent.MIXED.checks[0], *CATALOGUE.checks[1:], scripted_agent.MIXED.checks[2]],
    suites=[
        {"name": "quick", "checks": [*_NAMES, "llm"], "brief": True},
        {"name": "correctness", "checks": [*_NAMES[:2], "llm"]},
    ],
)
SELECTED = {
    "quick": (*BASIC, "matmul/square"),
    "correctness": CASES[:4],
    "probe": CASES[:1],
    "numerics": CASES[1:4],
    "matmul": CASES[4:],
}
# By what becomes of a case: its verdict and message.
FATES = {
    "pass": ("pass", ""),
    "warn": ("warn", "slow path"),
    "fail": ("fail", "wrong"),
    "error": ("error", "not tested, since apufleet's own code raised"),
    "unsupported": ("skip", "this device has no TF32"),
    "no memory": ("skip", "needs 2,048 MiB of GPU memory, and the job's budget is 1,024 MiB"),
    "quarantined": ("warn", "not run: it is quarantined on this stack (on a; quarantine 0123ab)"),
}


def result(case_id, fate="pass", **fields):
    verdict, message = FATES[fate]
    fields = {"message": message, "brief": case_id != "numerics/deep", **fields}
    return scripted_agent.case(case_id, verdict, **fields)


class Host:
    def __init__(
        self, store, name="halo", stack="a", device="cpu", catalogue=CATALOGUE, **runtimes
    ):
        self.device, self.catalogue = device, catalogue
        self.store, self.name, self.faults, self.unsent = store, name, Faults(), []
        self.lose_state()
        self.connect(stack, **runtimes)

    def lose_state(self):
        self.record = OwnRecord(SavedState(), self.name, self.catalogue, {})

    def connect(self, stack, problem="", device_named=False, **runtimes):
        """`runtimes` has `provides` and `others`, as for `hello`."""
        self.stack, self.problem, self.device_named = stack, problem, device_named
        said = hello(self.name, stack=stack, catalogue=self.catalogue, problem=problem, **runtimes)
        said.host.runtimes[0].device = self.device
        said.host.runtimes[0].device_named = device_named
        self.runtimes = {each.name: each for each in said.host.runtimes}
        self.epoch = self.store.write(offers.connect, said, "::1").host_epoch
        self.say()

    def wedge(self):
        fault = Incident("reset_failed", "0000:c5:00.0", "GPU reset(1) failed", 7, 100.0, 7, 100.0)
        self.faults = Faults("boot", (fault,))

    def start(self, *checks, **spec):
        self.store.submit(self.name, spec={"checks": checks, **spec})
        return self.resume()

    def resume(self):
        self.store.see(self.epoch, **vars(self.store.statuses[self.epoch]))
        return self.store.start(self.epoch)

    def end(self, offer, *cases, send=True, empty=(), **attempt):
        """End an attempt on the host. Unless `send`, its report waits in the spool."""
        self.store.wait(2)
        made = report(offer.key, *cases, **{"stack": self.stack, **attempt})
        for check in empty:
            made.empty_steps.add(check=check, device=offer.spec.devices[0])
        self.record.add(offer, made, self.now)
        self.unsent.append(made)
        if send:
            self.send()

    def send(self, index=-1):
        assert not self.store.write(
            reports.store_report, self.epoch.host_id, self.unsent.pop(index)
        )

    def run(self, name="quick", fates=None, all_cases="pass", **spec):
        """Run a check or a suite to its end, and return its job's id."""
        offer, fates = self.start(name, **spec), fates or {}
        cases = LLAMA_CASES if offer.spec.provides == LLAMA else SELECTED[name]
        chosen = [each for each in cases if each in spec.get("cases", cases)]
        first = offer.spec.runtime == "default"
        stack = self.stack if first else self.runtimes[offer.spec.runtime].fingerprint.digest
        self.end(offer, *(result(each, fates.get(each, all_cases)) for each in chosen), stack=stack)
        return offer.key.job_id

    def time_out(self, key: AttemptKey):
        """Let the collector give up waiting for an attempt."""
        self.store.wait(6 * 3600)
        self.store.sweep()
        assert self.store.job(key.job_id).attempts[-1].outcome

    def say(self):
        reasons = self.saved.own_reasons(self.now, 1000)
        self.store.see(self.epoch, reasons=list(map(columns.dump, reasons)))

    def confer(self):
        told = self.store.read(health_records.read, {self.epoch.host_id: True})
        self.record.replace(told[self.epoch.host_id].health_record)
        self.say()

    @property
    def now(self):
        return self.store.now.timestamp()

    @property
    def saved(self):
        runtimes = {
            name: RuntimeStatus(
                each.device,
                build_of(each.fingerprint.components),
                each.problem,
                each.device_named,
                specs.lacking(self.catalogue, each.provides),
                trial=each.trial,
            )
            for name, each in self.runtimes.items()
        }
        return msgspec.structs.replace(self.record.saved, runtimes=runtimes, faults=self.faults)

    def at_agent(self):
        return self.saved.assess(self.now, 1000)

    def at_collector(self):
        with self.store.database.reading() as db:
            return health.of_hosts(db, self.store.now, [self.epoch.host_id])[self.name]

    def reasons(self):
        """The reasons, once both sides have conferred. They must give the same."""
        self.confer()
        ours, theirs = self.at_agent(), self.at_collector()
        assert ours.health == theirs.health
        assert [(r.kind, r.cause, r.command) for r in ours.reasons] == [
            (r.kind, r.cause, r.command) for r in theirs.reasons
        ]
        return theirs.reasons

    def health(self):
        """The health in a word, and then the kinds of reason."""
        kinds = dict.fromkeys(each.kind for each in self.reasons())
        return " ".join([name_of(self.at_collector().health), *kinds])
