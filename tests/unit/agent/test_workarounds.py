"""Which switches are tried, and how often before one counts as a cure."""

import asyncio
import random
from types import SimpleNamespace

import pytest
import torch

from apufleet import specs
from apufleet.v1.agent_pb2 import Offer
from apufleet.v1.host_pb2 import Runtime
from apufleet.v1.job_pb2 import JobSpec
from apufleet.v1.result_pb2 import VERDICT_FAIL, VERDICT_PASS, CaseResult
from apufleet_agent.config.installation import BARE
from apufleet_agent.jobs import workarounds
from apufleet_agent.jobs.follow_up import FollowingUp
from apufleet_agent.jobs.preemption import Preemption
from apufleet_checks.cases import Failure
from apufleet_checks.switches import BY_NAME, SWITCHES, bearing_on
from apufleet_checks.torch_target import Torch
from apufleet_collector.notify.plain_text import plain
from tests.support.fault_table import scale
from tests.support.faults import damage
from tests.support.trials import plan_for, run_case


def names(case_id, provides="torch", **variables):
    return {each.name for each in bearing_on(case_id, provides, variables)}


def test_only_switches_that_bear_on_a_case_and_change_something_are_tried():
    assert names("numerics/softmax/softmax/fp32") == {"no-sdma"}
    assert names("transfer/create", HSA_ENABLE_SDMA="0", PYTORCH_HIP_ALLOC_CONF="a:b") == {
        "default-allocator"
    }
    assert {"rocblas", "no-miopen"} <= names("numerics/convolutions/2d/fp32")
    assert "no-miopen" not in names("numerics/matmul/plain-tall/fp32") | names("matmul/bf16/4096")
    assert "no-flash" in names("attention/flash/causal/bf16")
    on_llama = names("llm/dense-f16/flash", "llama.cpp")
    assert {"no-flash-attention", "small-micro-batch", "no-cooperative-matrices"} <= on_llama
    assert "hipblaslt" not in on_llama


@pytest.mark.parametrize("switch", SWITCHES, ids=lambda each: each.name)
def test_a_switch_is_one_that_a_job_may_set_and_a_message_leaves_as_it_is(switch):
    specs.resolve(
        JobSpec(checks=["probe"], env=switch.env), BARE.catalogue(), [Runtime(device="cpu")]
    )
    assert plain(switch.line, 500) == switch.line


@pytest.mark.parametrize("rate", [1, 0.7, 0.4, 0.2, 0.05])
def test_a_fault_that_comes_and_goes_is_seldom_taken_for_cured(rate):
    rng = random.Random(1)

    async def run(_):
        return CaseResult(verdict=VERDICT_FAIL if rng.random() < rate else VERDICT_PASS)

    async def seems_cured():
        try:
            passes, _ = await workarounds.baseline(run, 60)
            return (await workarounds.try_switch(run, SWITCHES[0], passes))[0] == VERDICT_PASS
        except workarounds.Undecided:
            return False

    async def count():
        return sum([await seems_cured() for _ in range(2000)])

    assert asyncio.run(count()) <= 10


def test_a_fault_that_stops_by_itself_has_no_cure():
    async def run(_):
        return CaseResult(verdict=VERDICT_PASS)

    with pytest.raises(workarounds.Undecided, match="stopped by itself"):
        asyncio.run(workarounds.try_switch(run, SWITCHES[0], 6))


def test_a_case_that_is_withheld_for_the_hosts_users_decides_nothing():
    async def run(_):
        return CaseResult(verdict="VERDICT_SKIP", withheld="WITHHELD_HAZARDOUS")

    with pytest.raises(workarounds.Undecided, match="could not be run again"):
        asyncio.run(workarounds.try_switch(run, SWITCHES[0], 6))


def test_a_switch_is_not_tried_on_a_hazardous_case_beside_a_desktop():
    judgement = SimpleNamespace(state=0, residents=(), is_shared=True)
    preemption = Preemption(Offer(), SimpleNamespace(judgement=judgement))
    spec = JobSpec(checks=["soak"], devices=["gpu"], follow_up={"case_id": "soak/sum/fp32"})
    following = FollowingUp(SimpleNamespace(preemption=preemption), spec, None, None, BARE)
    following._switch, case = "no-sdma", CaseResult(id="soak/sum/fp32", device="gpu:0")
    assert not asyncio.run(following.about_to_run(case, None))
    assert "a desktop is in use" in case.message


def test_turning_a_back_end_off_cures_a_case_that_forces_it():
    switch, case_id = BY_NAME["no-flash"], "attention/flash/causal/fp32"
    with damage("_scaled_dot_product_flash_attention_for_cpu", scale(2), result=0):
        with pytest.raises(Failure):
            run_case(case_id)
        try:
            with Torch({}).during(plan_for("attention", switch=switch)):
                assert run_case(case_id, switch=switch).details["backend"] == "math"
        finally:
            torch.backends.cuda.enable_flash_sdp(True)
