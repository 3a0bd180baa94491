"""Patterns in host memory, on sound memory and with planted faults."""

import mmap

import pytest

from apufleet.case_fields import is_cut_down
from apufleet_checks import host_memory, stress
from apufleet_checks.cases import MIB, Failure, Plan, Trial, Untestable
from apufleet_checks.cgroups import within_cgroup
from apufleet_checks.host_memory import BLOCK


def fill(span=2 * BLOCK + 5, budget=1024 * MIB):
    plan = Plan({"span": span, "duration": 1}, True, 1, gpu_budget=MIB, host_budget=budget)
    trial = Trial(plan, "stress/memory/cold", None, lambda: None)
    next(stress.cases(plan)).run(trial)
    return trial


def test_it_fills_the_hosts_budget_and_says_what_it_left_out():
    trial = fill(span=1 << 40, budget=136 * MIB)
    assert trial.message.startswith("38 MiB kept their patterns, all that fit in a budget of 136 ")
    assert (is_cut_down(trial), is_cut_down(fill())) == (True, False)
    assert trial.message.endswith("VRAM was left out")
    assert fill().measurements[0]["value"] == 2 * BLOCK + 5


@pytest.mark.parametrize("budget", [None, 0, 100 * MIB])
def test_a_budget_that_cannot_be_filled_is_no_pass(budget):
    with pytest.raises(Untestable, match="budget"):
        fill(budget=budget)


def test_the_tightest_cgroup_above_the_worker_limits_the_budget(tmp_path):
    assert within_cgroup(900, tmp_path) == 900
    files = {"proc/self/cgroup": "1:cpu:/\n0::/apufleet.slice/agent.service\n"}
    for group, limit in (("apufleet.slice", 640), ("apufleet.slice/agent.service", "max")):
        files[f"sys/fs/cgroup/{group}/memory.max"] = f"{limit}\n"
        files[f"sys/fs/cgroup/{group}/memory.stat"] = "anon 30\nfile 500\nshmem 10\nanon_thp 9\n"
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert [within_cgroup(each, tmp_path) for each in (900, 100)] == [600, 100]


class StuckBit(mmap.mmap):
    def __setitem__(self, place, value):
        super().__setitem__(place, value)
        super().__setitem__(-1, self[-1] | 4)


class SharedBlock(mmap.mmap):
    def __setitem__(self, place, value):
        super().__setitem__(place, value)
        if place.start == BLOCK:
            super().__setitem__(slice(BLOCK), value)


@pytest.mark.parametrize(
    ("memory", "said"),
    [(StuckBit, "block 3 of 3 of host memory: byte 4 is"), (SharedBlock, "pattern, in block 1 ")],
)
def test_faulty_memory_fails(monkeypatch, memory, said):
    monkeypatch.setattr(host_memory.mmap, "mmap", memory)
    with pytest.raises(Failure, match=said):
        fill()
