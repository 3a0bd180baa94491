"""What the agent remembers from job to job: failed draws, and GTT that was not given back."""

import asyncio

import pytest

from apufleet.v1.result_pb2 import VERDICT_FAIL, VERDICT_PASS, CaseResult
from apufleet.verdicts import verdict_name
from apufleet_agent.jobs import gtt_leaks
from apufleet_agent.jobs.failing_seeds import FailingSeeds
from apufleet_agent.simulation import GIB, SimulatedHost
from apufleet_agent.state_files import StateFile
from apufleet_agent.telemetry.sampler import Sampler

FAILED, PASSED = (CaseResult(id="a/b", verdict=each) for each in (VERDICT_FAIL, VERDICT_PASS))


@pytest.fixture
def ledger(tmp_path):
    return StateFile(tmp_path / "ledger.json")


def draws(ledger, stack="old", runtime="rocm", device="gpu"):
    return FailingSeeds(ledger, runtime, device, stack)


def test_the_first_four_seeds_are_kept_by_runtime_and_kind_of_device(ledger):
    for seed in (9, 3, 9, 7, 1, 5):
        draws(ledger).note(FAILED, seed)
    assert draws(ledger, device="gpu:1").seeds == {"a/b": [9, 3, 7, 1]}
    assert draws(ledger, device="cpu").seeds == draws(ledger, runtime="other").seeds == {}


def test_only_a_pass_on_another_stack_releases_a_seed(ledger):
    draws(ledger).note(FAILED, 1)
    draws(ledger).note(PASSED, 2)
    draws(ledger, "new").note(PASSED, 2, as_configured=False)
    assert draws(ledger).seeds == {"a/b": [1]}
    draws(ledger, "new").note(FAILED, 1)
    draws(ledger, "new").note(PASSED, 2)
    assert draws(ledger).seeds == {"a/b": [1]}
    draws(ledger, "newer").note(PASSED, 2)
    assert draws(ledger).seeds == {}


@pytest.mark.parametrize("damage", [b"", b'{"rocm gpu a/b": {"1', b"[1]", b'{"\xff": 1}'])
def test_a_damaged_file_is_replaced(tmp_path, ledger, damage):
    (tmp_path / "ledger.json").write_bytes(damage)
    draws(ledger).note(FAILED, 4)
    assert draws(ledger).seeds == {"a/b": [4]}


@pytest.fixture
def host(tmp_path):
    host = SimulatedHost(tmp_path / "root")
    host.gpu.set_memory(0, GIB)
    return host


def judged(host, ledger, gtt, meanwhile=lambda: None):
    before = Sampler(host.root).sample()
    host.gpu.set_memory(0, gtt)
    meanwhile()
    case = asyncio.run(gtt_leaks.judge(Sampler(host.root), before, ledger, "key", patience=0))
    return verdict_name(case.verdict)


def test_a_leak_warns_and_fails_only_if_the_next_run_leaks_too(host, ledger):
    verdicts = [judged(host, ledger, gtt * GIB) for gtt in (2, 2, 3, 4, 1)]
    assert verdicts == ["warn", "pass", "warn", "fail", "pass"]


def test_other_clients_are_allowed_for(host, ledger):
    assert judged(host, ledger, 3 * GIB, lambda: host.add_process(70, "vk", 2 * GIB)) == "pass"
    assert judged(host, ledger, 5 * GIB, lambda: host.add_process(71, "hip", kfd=True)) == "skip"


def test_a_deferred_free_is_waited_for(host, ledger):
    class Freeing(Sampler):
        def sample(self):
            taken = super().sample()
            host.gpu.set_memory(0, GIB)
            return taken

    sampler = Freeing(host.root)
    before = sampler.sample()
    host.gpu.set_memory(0, 9 * GIB)
    assert asyncio.run(gtt_leaks.judge(sampler, before, ledger, "key")).verdict == VERDICT_PASS
