"""The case `gtt-returned`: the GPU must give back the RAM of a worker that has gone."""

import asyncio
import time
from collections.abc import Sequence

from apufleet.specs import Step
from apufleet.v1.result_pb2 import (
    BETTER_LOWER,
    VERDICT_FAIL,
    VERDICT_PASS,
    VERDICT_SKIP,
    VERDICT_WARN,
    CaseResult,
)
from apufleet_agent.state_files import StateFile
from apufleet_agent.telemetry.sampler import Sample, Sampler
from apufleet_checks.patterns import matches

FILE = "gtt-leaks.json"
_MIB = 1 << 20
# Page tables, and buffers of a display that no client accounts for, come and go.
_SLACK = 64 * _MIB
# The kernel frees a process's GPU memory from a work queue, some time after its exit.
_DEFERRED_SECONDS = 10
_POLL_SECONDS = 0.25


def case_id(step: Step) -> str:
    return f"{step.check}/gtt-returned"


def is_wanted(step: Step, patterns: Sequence[str], finished: Sequence[CaseResult]) -> bool:
    selected = not step.brief and matches(case_id(step), patterns)
    return selected and all(case.id != case_id(step) for case in finished)


def why_unmeasurable(step: Step, before: Sample) -> str:
    if step.device == "cpu":
        return "the CPU device holds no GTT"
    return "" if before.memory else "no amdgpu device has a readable mem_info_gtt_used"


def used_gpu(cases: Sequence[CaseResult]) -> bool:
    """Whether a case ran on a GPU. A crash counts, being the likeliest to leave memory."""
    tested = (VERDICT_PASS, VERDICT_WARN, VERDICT_FAIL)
    return any(case.verdict in tested and case.device.startswith("gpu:") for case in cases)


def skipped(reason: str) -> CaseResult:
    return CaseResult(verdict=VERDICT_SKIP, message=reason)


async def judge(
    sampler: Sampler,
    before: Sample,
    state_file: StateFile,
    key: str,
    patience: float = _DEFERRED_SECONDS,
) -> CaseResult:
    """Judge the GTT left since `before`. No worker may run at that time or at this one."""
    deadline = time.monotonic() + patience
    while True:
        after = await asyncio.to_thread(sampler.sample)
        if not before.memory.keys() <= after.memory.keys():
            return skipped("mem_info_gtt_used can no longer be read")
        left = max(0, _unowned(after, before) - _unowned(before, before))
        if left <= _SLACK or time.monotonic() >= deadline:
            break
        await asyncio.sleep(_POLL_SECONDS)
    found = f"{left // _MIB:,} MiB more GTT is in use {patience:g} s after the worker's exit"
    if left > _SLACK and (others := _unaccountable(before, after)):
        return skipped(f"{found}, but {others}")
    case = CaseResult(verdict=VERDICT_PASS, message="the worker's GTT was given back")
    case.measurements.add(name="gtt_left", value=left, unit="B", better=BETTER_LOWER)
    with state_file.entry(key) as leaks:
        in_a_row = max(leaks, default=0) + 1
        leaks.clear()
        if left > _SLACK:
            leaks[in_a_row] = found
            case.verdict = VERDICT_FAIL if in_a_row > 1 else VERDICT_WARN
            case.message = f"{found}, and no visible process holds it; " + (
                f"that makes {in_a_row} runs in a row, and only a reboot may free it"
                if in_a_row > 1
                else "this fails if it happens again in the next run"
            )
    return case


def _unowned(sample: Sample, before: Sample) -> int:
    """Bytes of GTT that no client accounts for, on the GPUs that were measured at first."""
    processes = sample.clients.processes if sample.clients and before.clients else ()
    return sum(
        sample.memory[pci].gtt_used - sum(each.memory.get((pci, "gtt"), 0) for each in processes)
        for pci in before.memory
    )


def _unaccountable(before: Sample, after: Sample) -> str:
    if not before.clients or not after.clients:
        return "the GPU's other clients cannot be read"
    # Not every kernel counts ROCm's allocations in a client's fdinfo.
    if names := sorted({each.name for each in after.clients.processes if each.uses_kfd}):
        return f"it may belong to another ROCm process ({', '.join(names[:3])})"
    return ""
