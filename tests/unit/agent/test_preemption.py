from copy import copy
from dataclasses import replace

import pytest

from apufleet.v1 import host_pb2
from apufleet.v1.agent_pb2 import AttemptKey, Cordon, Offer
from apufleet.v1.job_pb2 import JobSpec
from apufleet.v1.result_pb2 import VERDICT_SKIP, WITHHELD_HAZARDOUS, CaseResult
from apufleet_agent.idleness.monitor import IdleMonitor
from apufleet_agent.idleness.observations import Observation
from apufleet_agent.idleness.states import Judgement
from apufleet_agent.idleness.thresholds import Thresholds
from apufleet_agent.jobs.preemption import Preemption
from apufleet_agent.jobs.runner import JobRunner
from apufleet_agent.reports.spool import Spool
from apufleet_agent.simulation import GIB
from apufleet_agent.telemetry.sampler import Sampler
from apufleet_checks.hazards import HAZARDS
from apufleet_checks.patterns import matches
from apufleet_collector.db import urls
from apufleet_collector.db.database import opened
from tests.support.stores import Store
from tests.support.trials import cases_of, plan_for

IDLE = Judgement(state=host_pb2.HOST_STATE_IDLE, history=(Observation(0, None),))
HAZARDOUS = CaseResult(id="numerics/convolutions/3d/fp16", device="gpu:0")


def watching(tmp_path, **facts):
    monitor = IdleMonitor(Sampler(tmp_path), Thresholds())
    monitor.judgement = replace(IDLE, **facts)
    return monitor


@pytest.mark.parametrize("facts", [{"residents": ("ollama",)}, {"desktop_in_use": True}])
def test_a_hazardous_case_is_left_out_only_unattended_on_a_gpu_that_someone_uses(tmp_path, facts):
    exposed = Preemption(Offer(), watching(tmp_path, **facts))
    withheld = exposed.withheld(HAZARDOUS, "")
    assert (withheld.verdict, withheld.withheld) == (VERDICT_SKIP, WITHHELD_HAZARDOUS)
    assert not exposed.withheld(CaseResult(id=HAZARDOUS.id, device="cpu"), "")
    assert not exposed.withheld(CaseResult(id="numerics/convolutions/2d/fp16", device="gpu:0"), "")
    assert not Preemption(Offer(now=True), watching(tmp_path, **facts)).withheld(HAZARDOUS, "")
    assert not Preemption(Offer(), watching(tmp_path)).withheld(HAZARDOUS, "")


def test_why_a_case_was_withheld_survives_storage_and_a_resume(tmp_path):
    offer = Offer(quarantined=[{"case_id": "probe/kernel", "fingerprint_digest": "d"}])
    preemption = Preemption(offer, watching(tmp_path, desktop_in_use=True))
    sent = [CaseResult(id="probe/kernel", role="CASE_ROLE_FIRST_USE"), copy(HAZARDOUS)]
    for each in sent:
        each.MergeFrom(preemption.withheld(each, "d"))
    with opened(urls.sqlite(tmp_path / "test.db")) as database:
        store = Store(database)
        host = store.connect()
        store.submit("halo")
        job = store.run(host, *sent, outcome="yielded")
        store.wait(3600)
        store.see(host)
        resumed = store.start(host).finished
    fields = [(each.withheld, each.role) for each in sent]
    assert all(withheld for withheld, _ in fields)
    for cases in (job.cases, resumed):
        assert [(each.withheld, each.role) for each in cases] == fields


def test_every_hazard_names_cases_that_exist():
    for pattern in (pattern for patterns in HAZARDS.values() for pattern in patterns):
        check = pattern.partition("/")[0]
        params = {"batches": "4096,16384"} if check == "train" else {}
        ids = cases_of(check, plan_for(check, params, device="gpu"))
        assert any(matches(case_id, [pattern]) for case_id in ids), pattern


def test_the_budget_is_capped_beside_a_model(tmp_path):
    budget = {"gpu_budget": 50 * GIB, "host_budget": GIB}
    assert Preemption(Offer(), watching(tmp_path)).capped(budget) == budget
    capped = Preemption(Offer(), watching(tmp_path, residents=("ollama",))).capped(budget)
    assert capped == {"gpu_budget": 4 * GIB, "host_budget": GIB}


def test_a_stack_known_to_hang_gets_no_unattended_gpu_work_beside_a_users(tmp_path):
    runner = JobRunner({}, watching(tmp_path), Spool(tmp_path / "spool", ""))
    runner.hangs = {"default": "MES is 0x83"}
    assert not runner.status().withheld_runtimes
    runner.monitor.judgement = replace(IDLE, residents=("ollama",))
    spec = JobSpec(runtime="default", devices=["gpu"])
    reply = runner.handle_offer(Offer(key=AttemptKey(job_id="a", number=1), spec=spec))
    assert (reply.accepted, "MES is 0x83" in reply.reason) == (False, True)
    assert list(runner.status().withheld_runtimes) == ["default"]


@pytest.mark.parametrize("origin", [{"schedule": "nightly"}, {"rerun": True}])
def test_a_cordon_holds_and_ends_the_jobs_that_nobody_submitted(tmp_path, origin):
    runner = JobRunner({}, watching(tmp_path), Spool(tmp_path / "spool", ""))
    offer = Offer(key=AttemptKey(job_id="a", number=1), **origin)
    assert not Preemption(offer, runner.monitor).reason_to_yield()
    runner.set_cordon(Cordon(cordoned=True))
    reply = runner.handle_offer(offer)
    assert (reply.accepted, reply.reason) == (False, "cordoned")
    assert Preemption(offer, runner.monitor).reason_to_yield() == "cordoned"
    assert not Preemption(Offer(), runner.monitor).reason_to_yield()
