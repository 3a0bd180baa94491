"""Runs a case's problems, and turns a wrong result into a bug report."""

import contextlib
import random
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch

from apufleet_checks import devices
from apufleet_checks.cases import Case, Plan, Skip, Trial, WrongResult, derive_seed
from apufleet_checks.devices import DTYPES
from apufleet_checks.judging import blame
from apufleet_checks.judging.comparisons import Comparison, Expectation, compare, relative_error
from apufleet_checks.judging.problems import Outputs, Problem
from apufleet_checks.judging.runs import Expectations, Reference, Run
from apufleet_checks.upstream.workarounds import run_or_work_around

# A case's problems. One that draws shapes takes them from the generator.
Problems = Callable[[random.Random], Iterable[Problem]]

# For each element of a problem: the reference, a nudged copy, their gradients and the spreads.
HOST_BYTES = 64
_DEVICE_COPIES = 4
# A result that needs at most this share of an estimated tolerance is spared a better estimate.
_CLEARLY_RIGHT = 0.5
# No mistake in a problem could raise these, and nor could a reference on the CPU.
GPU_ERROR = re.compile("(HIP|CUDA) error|hipError")


@dataclass(frozen=True)
class Judged:
    """What most cases run: some problems in one type."""

    problems: Problems
    dtype: str
    # Cases that name the same design draw the same numbers, and so can divide it among them.
    design: str = ""

    def __call__(self, trial: Trial) -> None:
        seed = derive_seed(trial.plan.seed, self.design) if self.design else trial.seed
        judge(trial, self.problems(random.Random(seed)), self.dtype)


@dataclass(frozen=True)
class WithWorkaround(Judged):
    """Problems that may meet a known fault, and the context in which they avoid it."""

    workaround: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
    # What to compute in that context, if not the same.
    instead: Problems | None = None

    def __call__(self, trial: Trial) -> None:
        def worked_around() -> None:
            with self.workaround():
                Judged(self.instead or self.problems, self.dtype, self.design)(trial)

        run_or_work_around(trial, lambda: Judged.__call__(self, trial), worked_around)


def in_each_dtype(
    plan: Plan, name: str, problems: Problems | Iterable[Problem], brief: bool = False
) -> Iterator[Case]:
    """One case for each of the job's types. Give a function only if it draws its shapes."""
    listed = [] if callable(problems) else list(problems)
    make = problems if callable(problems) else lambda _: listed
    for dtype in plan.params["dtypes"]:
        yield Case(f"{name}/{dtype}", Judged(make, dtype), brief, drawn=callable(problems))


def in_one_dtype(name: str, problems: Iterable[Problem], dtype: str) -> Case:
    listed = list(problems)
    return Case(f"{name}/{dtype}", Judged(lambda _: listed, dtype))


def judge(
    trial: Trial,
    problems: Iterable[Problem],
    dtype: str,
    tf32: bool = False,
    shared: Reference | None = None,
) -> None:
    """Raise Failure at the first wrong result. `shared` is for a lone problem that others pose too.

    Problems beyond the budget, and those that torch does not implement, are passed over.
    """
    closest: tuple[float, float, float | None] | None = None
    skips: list[str] = []
    kind = DTYPES[dtype]
    with devices.fp32_precision(tf32=tf32):
        for problem in problems:
            # Stays in the details if the problem raises.
            trial.details["op"] = f"{problem} in {dtype}"
            on_device = problem.elements * _DEVICE_COPIES + problem.device_scratch
            try:
                trial.require_memory(on_device * kind.itemsize, problem.elements * HOST_BYTES)
            except Skip as skip:
                # First, since the message then shows that more memory would test more.
                skips.insert(0, str(skip))
                continue
            try:
                found = _solve(trial, Run(trial, problem, kind, shared), dtype)
            except blame.Unimplemented as skip:
                skips.append(str(skip))
                continue
            if trial.is_large:
                trial.device.release_memory()
            closest = found if closest is None or found[0] > closest[0] else closest
    trial.details.pop("op", None)
    if closest is None:
        raise Skip(skips[0] if skips else "it has no problem for these parameters")
    if skips:
        trial.message = f"in part, without {len(skips)} of its problems: {skips[0]}"
    _measure(trial, *closest)


def _solve(trial: Trial, run: Run, dtype: str) -> tuple[float, float, float | None]:
    """For the result nearest its tolerance: the share used, its error, and the CPU's."""
    # The device goes first, so that a back end which declines costs no reference.
    got = _results(trial, run)
    expected, found = compare_all(got, run)
    # A wrong output usually explains wrong gradients, and comes before them.
    wrong = [name for name in found if found[name].complaint]
    name = wrong[0] if wrong else max(found, key=lambda name: found[name].used)
    comparable = got[name].shape == expected[name].values.shape
    error = relative_error(got[name], expected[name].values) if comparable else 0.0
    cpu_error = None
    if (
        trial.device.is_gpu
        and dtype == "fp32"
        and run.problem.cpu_context
        and not run.problem.exact
    ):
        # Only context: the CPU may lack the kernel, and its fp32 is no oracle.
        with contextlib.suppress(Exception):
            cpu_error = relative_error(run.on(devices.CPU)[name], expected[name].values)
    if not wrong:
        return found[name].used, error, cpu_error
    _measure(trial, found[name].used, error, cpu_error)
    trial.details["where"] = found[name].where
    if right := [each for each in found if each not in wrong]:
        trial.details["right"] = _some(right)
    trial.details["wrong"] = _some(wrong)
    trial.details["repeats"] = _repeats(trial, run, got[name], name, expected[name])
    raise WrongResult(f"{run.problem} in {dtype}: {name} {found[name].complaint}", name, error)


def _results(trial: Trial, run: Run) -> Outputs:
    try:
        with blame.skipping_unimplemented(run.problem.refusals):
            return run.fetched_from(trial.device)
    except (RuntimeError, ValueError, TypeError, IndexError) as error:
        if not blame.is_out_of_memory(error) and not GPU_ERROR.search(str(error)):
            # If float64 cannot compute it either, the problem is at fault and this raises.
            run.right_values()
        raise


def compare_all(got: Outputs, run: Run) -> tuple[Expectations, dict[str, Comparison]]:
    """Most results are clearly right before any nudged run. None is wrong before all of them."""
    found: dict[str, Comparison] = {}
    for expected in run.estimates():
        for name, expectation in expected.items():
            if name not in found or not found[name].used <= _CLEARLY_RIGHT:
                found[name] = compare(got[name], expectation)
        if all(each.used <= _CLEARLY_RIGHT for each in found.values()):
            break
    return expected, found


def _repeats(trial: Trial, run: Run, first: torch.Tensor, name: str, expected: Expectation) -> str:
    try:
        again = run.fetched_from(trial.device)[name]
    except Exception as error:
        return f"a second run raised {blame.summary(error).splitlines()[0]}"
    if not compare(again, expected).complaint:
        return "no: a second run was right, so the fault is intermittent"
    if compare(again, Expectation(first.double())).complaint:
        return "yes, with other wrong values"
    return "yes, with the same values"


def _measure(trial: Trial, used: float, error: float, cpu_error: float | None) -> None:
    trial.measure("tolerance_used", used, "1")
    trial.measure("relative_error", error, "")
    if cpu_error is not None:
        trial.measure("cpu_fp32_error", cpu_error, "")


def _some(names: list[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if names[8:] else "")
