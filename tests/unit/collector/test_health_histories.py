"""Random histories of one host, judged by its agent, its collector and a plain account of them."""

import itertools

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from apufleet.policy.health import MAX_AGE, name_of
from apufleet.v1.job_pb2 import JOB_STATE_QUEUED
from apufleet_agent.health.faults import Faults
from apufleet_collector.jobs import transitions
from tests.support.health_model import BASIC, CASES, FATES, SELECTED, Host, result

DAY = 86400
NAMES = (f"host-{number}" for number in itertools.count())
fates = st.one_of(
    st.just({}),
    st.dictionaries(st.sampled_from(CASES), st.sampled_from(list(FATES)), max_size=3),
    st.sampled_from(list(FATES)).map(lambda fate: dict.fromkeys(CASES, fate)),
)
runs = st.tuples(
    st.just("run"),
    st.sampled_from(["quick", "quick", "correctness", "probe", "numerics", "matmul"]),
    fates,
    st.sampled_from(["whole"] * 4 + ["one case", "cancel", "yielded", "lost", "killed", "late"]),
    st.integers(0, 3),
)
others = st.sampled_from(["upgrade", "fault", "reboot", "lose state", "day", "week", "deliver"])
histories = st.lists(st.one_of(runs, runs, others.map(lambda name: (name,))), max_size=10)


class History:
    def __init__(self, store):
        self.store, self.host = store, Host(store, next(NAMES))
        # By case: its last real result, and its last one that was not kept from running.
        self.tested, self.answered = {}, {}
        self.stacks = itertools.cycle("ba")
        self.agent_knows_all = True

    def end(self, offer, case_ids, fates, **attempt):
        self.host.end(offer, *(result(id, fates.get(id, "pass")) for id in case_ids), **attempt)
        for case_id in case_ids:
            fate = fates.get(case_id, "pass")
            if fate in ("pass", "warn", "fail"):
                self.tested[case_id] = fate
            if fate in ("pass", "warn", "fail", "unsupported"):
                self.answered[case_id] = (fate, self.host.stack, self.host.now)

    def cancel(self, offer):
        self.store.write(transitions.cancel, offer.key.job_id)

    def run(self, name, fates, ending, done):
        host, chosen = self.host, SELECTED[name]
        if ending == "one case":
            chosen = chosen[done % len(chosen) :][:1]
        offer = host.start(name, **({"cases": chosen} if ending == "one case" else {}))
        if ending == "cancel":
            self.cancel(offer)
            self.end(offer, chosen[:done], fates, outcome="cancelled")
        elif ending in ("yielded", "lost"):
            self.end(offer, chosen[:done], fates, outcome=ending)
            self.end(host.resume(), chosen[done:], fates)
        elif ending == "killed":
            self.end(offer, chosen[:done], fates, outcome="lost")
            while self.store.job(offer.key.job_id).state == JOB_STATE_QUEUED:
                self.end(host.resume(), [], fates, outcome="lost")
            self.agent_knows_all = False
        elif ending == "late":
            self.end(offer, chosen, fates, send=False)
            host.time_out(offer.key)
            self.cancel(offer)
        else:
            self.end(offer, chosen, fates)

    def step(self, name, *arguments):
        host = self.host
        match name:
            case "run":
                self.run(*arguments)
            case "upgrade":
                host.connect(next(self.stacks))
            case "fault":
                host.wedge()
            case "reboot":
                host.faults = Faults()
            case "lose state":
                host.lose_state()
                self.agent_knows_all = False
            case "deliver":
                while host.unsent:
                    host.send()
            case _:
                self.store.wait(DAY if name == "day" else 7 * DAY)

    def check(self):
        host = self.host
        alone = name_of(host.at_agent().health)
        health = host.health().split()[0]
        if host.unsent:
            self.agent_knows_all = False
            return
        if self.agent_knows_all:
            assert alone == health
        self.agent_knows_all = True
        assert (health == "failing") == bool(
            "fail" in self.tested.values() or host.faults.unrecovered
        )
        if health == "healthy":
            answers = [self.answered[case_id] for case_id in BASIC]
            assert all(stack == host.stack for _, stack, _ in answers)
            real = [time for fate, _, time in answers if fate != "unsupported"]
            assert answers[0][0] != "unsupported"
            assert len(real) >= 2
            assert host.now - min(real) <= MAX_AGE


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
@settings(max_examples=40, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(history=histories, passed_first=st.booleans())
def test_both_sides_agree_and_only_a_real_recent_pass_is_healthy(store, history, passed_first):
    played = History(store)
    for step in [("run", "quick", {}, "whole", 0)] * passed_first + history + [("deliver",)]:
        played.step(*step)
        played.check()
    # Whatever has happened, a host that is mended and tested is not blamed.
    for step in [
        ("reboot",),
        *(("run", name, {}, "whole", 0) for name in ("correctness", "matmul")),
    ]:
        played.step(*step)
    assert played.host.health() == "healthy"
