"""The `stress` check: other checks' cases under sustained load. Importing it imports no torch."""

import dataclasses
import importlib
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from apufleet_checks import host_memory
from apufleet_checks.cases import MIB, Case, Failure, Plan, Skip, Trial, Untestable
from apufleet_checks.catalogue import CHECKS
from apufleet_checks.cgroups import within_cgroup
from apufleet_checks.steps import run_case

# The load is in parts, each with a result and sensors of its own, and from which a job can resume.
_PARTS = 12
# Seconds. After a break, the load runs this long before anything is called hot.
_WARM_UP = 600
_BENCHMARK_SECONDS = 600
# Of the budget. The rest is for the block that is being compared.
_MEMORY_SHARE = 0.95

# A case of another check, with that check's name and plan.
_Borrowed = tuple[str, Plan, Case]


def cases(plan: Plan) -> Iterator[Case]:
    load = _Load(plan)
    yield Case("memory/cold", _fill_memory)
    for number in range(1, _PARTS + 1):
        yield Case(f"load/{number:02}", load.part)
    for check in (each.name for each in CHECKS if each.kind == "benchmark"):
        for borrowed in _borrow(plan, check, _BENCHMARK_SECONDS):
            name, compiles = f"hot/{check}/{borrowed[2].name}", borrowed[2].compiles
            yield Case(name, partial(load.while_hot, partial(_time, borrowed)), compiles=compiles)
    yield Case("memory/hot", partial(load.while_hot, _fill_memory))


class _Load:
    def __init__(self, plan: Plan) -> None:
        self._seconds = plan.params["duration"] / _PARTS
        # The devices that this worker has loaded.
        self._hot: set[str] = set()

    def part(self, trial: Trial) -> None:
        plan, began = trial.plan, time.monotonic()
        self._heat(trial, self._seconds)
        checked = [
            _run(trial, each)
            for check in ("numerics", "attention", "llm")
            for each in _borrow(plan, check)
            if each[2].brief and each[2].on_device
        ]
        if not any(checked):
            raise Untestable("no case of correctness could be run under the load")
        trial.timed = began, time.monotonic()
        trial.message = f"{sum(checked)} cases were right after {self._seconds:.3g} s of load"

    def while_hot(self, run: Callable[[Trial], None], trial: Trial) -> None:
        if trial.device.name not in self._hot:
            self._heat(trial, min(self._seconds, _WARM_UP))
        run(trial)

    def _heat(self, trial: Trial, seconds: float) -> None:
        """Keep the device at work: `soak` checks each answer, and llama-bench only loads it."""
        plan, until = trial.plan, time.monotonic() + seconds
        for turn in itertools.count():
            # A case that is skipped leaves its share of the time to the next turn.
            work = _borrow(plan, "soak", duration=seconds) or _borrow(plan, "llm-speed")
            if not any([_run(trial, each, turn) for each in work]):  # noqa: C419
                raise Untestable("no load fits the job's memory budget")
            if (seconds := until - time.monotonic()) <= 0:
                break
        self._hot.add(trial.device.name)


def _borrow(
    plan: Plan, check: str, seconds: float = math.inf, **params: float
) -> Sequence[_Borrowed]:
    """List another check's cases, or none if this runtime cannot run it."""
    if check not in plan.borrowed:
        return []
    module, own = plan.borrowed[check]
    plan = dataclasses.replace(plan, params={**own, **params}, time_limit=seconds, selected=None)
    listed = list(importlib.import_module(module).cases(plan))
    plan = dataclasses.replace(plan, selected=[case.name for case in listed])
    return [(check, plan, case) for case in listed]


def _run(trial: Trial, borrowed: _Borrowed, turn: int = 0) -> bool:
    """Return whether the case could be run. Each part of the load gives it other inputs."""
    check, plan, case = borrowed
    plan = dataclasses.replace(plan, seed=trial.seed + turn)
    own = Trial(plan, f"{check}/{case.name}", trial.device, trial.beat)
    try:
        run_case(case, own, trial.device)
    except Skip:
        return False
    except Failure as failure:
        trial.details |= own.details
        raise Failure(f"{own.case_id}: {failure}") from None
    trial.warnings += [text for text in own.warnings if text not in trial.warnings]
    return True


def _time(borrowed: _Borrowed, trial: Trial) -> None:
    _, trial.plan, case = borrowed
    case.run(trial)


def _fill_memory(trial: Trial) -> None:
    plan = trial.plan
    # llama.cpp has no way to write patterns, but an APU's memory is the host's.
    has_torch = "memory" in plan.borrowed
    memory = importlib.import_module(plan.borrowed["memory"][0]) if has_torch else host_memory
    if (budget := plan.gpu_budget if plan.on_gpu and has_torch else plan.host_budget) is None:
        raise Untestable("the memory budget is not known, so it cannot be filled")
    if not (plan.on_gpu and has_torch):
        budget = within_cgroup(budget)
        trial.plan = dataclasses.replace(plan, host_budget=budget)
    try:
        size = memory.patterns(plan.params["span"], trial, _MEMORY_SHARE)
    except Skip as skip:
        raise Untestable(str(skip)) from None
    finally:
        # Otherwise running out of memory would be a skip, and the burn-in would pass.
        trial.is_large = False
    trial.message = f"{size // MIB:,} MiB kept their patterns"
    # By these words, a pass cannot end a failure that had more memory.
    if size < plan.params["span"] // 8 * 8:
        trial.message += f", all that fit in a budget of {budget // MIB:,} MiB"
    if plan.on_gpu and not has_torch:
        trial.message += "; with no torch, the CPU wrote them, and VRAM was left out"
