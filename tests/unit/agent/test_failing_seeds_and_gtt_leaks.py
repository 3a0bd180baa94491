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
def state_file(tmp_path):
    return StateFile(tmp_path / "notes.json")


def draws(state_file, stack="old", runtime="rocm", device="gpu"):
    return FailingSeeds(state_file, runtime, device, stack)


def test_the_first_four_seeds_are_kept_by_runtime_and_kind_of_device(state_file):
    for seed in (9, 3, 9, 7, 1, 5):
        draws(state_file).note(FAILED, seed)
    assert draws(state_file, device="gpu:1").seeds == {"a/b": [9, 3, 7, 1]}
    assert draws(state_file, device="cpu").seeds == draws(state_file, runtime="other").seeds == {}


def test_only_a_pass_on_another_stack_releases_a_seed(state_file):
    draws(state_file).note(FAILED, 1)
    draws(state_file).note(PASSED, 2)
    draws(state_file, "new").note(PASSED, 2, as_configured=False)
    assert draws(state_file).seeds == {"a/b": [1]}
    draws(state_file, "new").note(FAILED, 1)
    draws(state_file, "new").note(PASSED, 2)
    assert draws(state_file).seeds == {"a/b": [1]}
    draws(state_file, "newer").note(PASSED, 2)
    assert draws(state_file).seeds == {}


@pytest.mark.parametrize("damage", [b"", b'{"rocm gpu a/b": {"1', b"[1]", b'{"\xff": 1}'])
def test_a_damaged_file_is_replaced(tmp_path, state_file, damage):
    (tmp_path / "notes.json").write_bytes(damage)
    draws(state_file).note(FAILED, 4)
    assert draws(state_file).seeds == {"a/b": [4]}


@pytest.fixture
def host(tmp_path):
    host = SimulatedHost(tmp_path / "root")
    host.gpu.set_memory(0, GIB)
    return host


def judged(host, state_file, gtt, meanwhile=lambda: None):
    before = Sampler(host.root).sample()
    host.gpu.set_memory(0, gtt)
    meanwhile()
    case = asyncio.run(gtt_leaks.judge(Sampler(host.root), before, state_file, "key", patience=0))
    return verdict_name(case.verdict)


def test_a_leak_warns_and_fails_only_if_the_next_run_leaks_too(host, state_file):
    verdicts = [judged(host, state_file, gtt * GIB) for gtt in (2, 2, 3, 4, 1)]
    assert verdicts == ["warn", "pass", "warn", "fail", "pass"]


def test_other_clients_are_allowed_for(host, state_file):
    assert judged(host, state_file, 3 * GIB, lambda: host.add_process(70, "vk", 2 * GIB)) == "pass"
    assert (
        judged(host, state_file, 5 * GIB, lambda: host.add_process(71, "hip", kfd=True)) == "skip"
    )


def test_a_deferred_free_is_waited_for(host, state_file):
    class Freeing(Sampler):
        def sample(self):
            taken = super().sample()
            host.gpu.set_memory(0, GIB)
            return taken

    sampler = Freeing(host.root)
    before = sampler.sample()
    host.gpu.set_memory(0, 9 * GIB)
    assert asyncio.run(gtt_leaks.judge(sampler, before, state_file, "key")).verdict == VERDICT_PASS
