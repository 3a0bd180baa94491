"""Judges what one call returned, by the rules that the checks use."""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from apufleet_checks.calls import references, traits
from apufleet_checks.calls.call import Call, type_name
from apufleet_checks.cases import Plan, Trial, Untestable
from apufleet_checks.judging.comparisons import Expectation, compare, relative_error
from apufleet_checks.judging.inputs import Input
from apufleet_checks.judging.problems import Outputs, Problem
from apufleet_checks.judging.runs import Run
from apufleet_checks.judging.verdicts import HOST_BYTES, compare_all

NOT_FINITE = "its inputs are not finite"
_WITH_INDICES = re.compile("sort|topk|kthvalue|(nan)?median|(cum)?(max|min)")
# They do not read their first argument.
OVERWRITES = ("copy_", "fill_", "zero_")
# Times the error of the CPU.
_AS_FAR = 2
# A value this near to the largest of its type may be rounded past it.
_NEARLY = 0.99
# The square of a larger input overflows the fp32 in which kernels work.
_HUGE = math.sqrt(torch.finfo(torch.float32).max) / 1000
_TINY = math.sqrt(torch.finfo(torch.float32).tiny) * 1000
_SUM_OF_SQUARES = re.compile(r"(linalg_vector_|_foreach_)?norm|std(_mean)?|dist|hypot")


class Judgement(NamedTuple):
    # "pass", "fail", "skip", or "warn" for an honest overflow.
    verdict: str
    message: str = ""
    where: str = ""
    # The share of the tolerance.
    used: float = 0
    # The position of the result that is wrong.
    result: int = 0


def fits(elements: int, budget: int | None) -> bool:
    return budget is None or elements * HOST_BYTES <= budget


def is_spoilt(tensor: Tensor) -> bool:
    """Whether kernels may differ on what follows from it. Minus infinity is at home in masks."""
    return bool(tensor.isnan().any() or tensor.isposinf().any())


def lowest_type(floats: list[Tensor]) -> torch.dtype | None:
    return max((each.dtype for each in floats), key=lambda it: torch.finfo(it).eps, default=None)


def judge(
    call: Call, results: list[Tensor | None], budget: int | None, beat: Callable[[], None]
) -> Judgement:
    """`call` has its inputs as they were before it ran."""
    if any(map(is_spoilt, _read_floats(call))):
        return Judgement("skip", NOT_FINITE)
    present = {str(at): r for at, r in enumerate(results) if r is not None and r.numel()}
    # Indices beside values are left out, since a tie may go either way.
    if _WITH_INDICES.fullmatch(call.name):
        present.pop("1", None)
    floats = {name: each for name, each in present.items() if each.is_floating_point()}
    if not (chosen := floats or present):
        return Judgement("skip", "it returns no tensor")
    if any(each.is_complex() for each in present.values()):
        return Judgement("skip", "it returns complex numbers")
    if any(each.element_size() == 1 for each in floats.values()):
        return Judgement("skip", "it returns floats of fewer than 16 bits")
    if is_unsorted := call.name == "topk" and call.arguments.get("sorted") is False:
        call = Call(call.op, call.arguments | {"sorted": True}, call.on_gpu)
    if _squares_underflow(call):
        return Judgement("skip", "its inputs are so small that their squares underflow")
    if not fits(
        _problem(call, chosen).elements + sum(each.numel() for each in chosen.values()), budget
    ):
        return Judgement("skip", "it is past the memory budget")
    got = {name: each.detach().to("cpu", copy=True) for name, each in chosen.items()}
    if call.name in ("argmax", "argmin"):
        return _of_position(call, got["0"])
    if is_unsorted:
        largest = call.arguments.get("largest", True)
        got["0"] = got["0"].sort(dim=call.arguments.get("dim", -1), descending=largest).values
    run = run_of(call, chosen, beat)
    try:
        right = run.right_values()
    except Untestable as error:
        cause = str(error.__cause__).partition("\n")[0][:120]
        return Judgement("skip", f"the CPU cannot compute it in float64: {cause}")
    overflows = [_excuse_overflow(call, got, name, right[name]) for name in right]
    _, found = compare_all(got, run)
    for name, each in found.items():
        if (
            each.complaint
            and call.on_gpu
            and cpu_is_as_far(call, int(name), got[name], right[name])
        ):
            return Judgement("skip", "the CPU's own kernel is as far from float64 for these inputs")
        if each.complaint:
            which = f"result {name}" if len(results) > 1 else "its result"
            return Judgement("fail", f"{which} {each.complaint}", each.where, result=int(name))
    if overflow := next(filter(None, overflows), ""):
        return Judgement("warn", overflow)
    return Judgement("pass", used=max((each.used for each in found.values()), default=0))


def run_of(call: Call, results: Outputs, beat: Callable[[], None]) -> Run:
    """Return what float64 expects of these results, which are named by their position."""
    floats = [each for each in results.values() if each.is_floating_point()]
    trial = Trial(Plan({}, call.on_gpu, seed=0), call.name, None, beat)
    return Run(trial, _problem(call, results), lowest_type(call.floats + floats) or torch.float32)


def _squares_underflow(call: Call) -> bool:
    """On a GPU, the CPU's own kernel shows what such inputs cost."""
    if call.on_gpu or not _SUM_OF_SQUARES.fullmatch(call.name):
        return False
    return any(each.numel() and 0 < each.abs().max() < _TINY for each in call.floats)


def cpu_is_as_far(call: Call, position: int, got: Tensor, right: Tensor) -> bool:
    """Whether torch's formula loses that much on these inputs. The CPU can excuse, never accuse."""
    own = call.copied()
    try:
        result = own.results(own.run())[position]
    except Exception:
        return False
    if result is None or not result.shape == got.shape == right.shape:
        return False
    finite = got.isfinite()
    if not torch.equal(finite, result.isfinite()):
        return False
    errors = [relative_error(each[finite], right[finite]) for each in (got, result)]
    return errors[0] <= _AS_FAR * errors[1]


def _read_floats(call: Call) -> list[Tensor]:
    """Leave out what is only overwritten, which may hold anything."""
    unread = (
        ("out", "self") if call.name in OVERWRITES or call.arguments.get("beta") == 0 else ("out",)
    )
    if references.ATTENTION.fullmatch(call.name):
        unread = ("logsumexp",)
    kept = {name: value for name, value in call.arguments.items() if name not in unread}
    return Call(call.op, kept, call.on_gpu).floats


def _problem(call: Call, results: Outputs) -> Problem:
    def compute(**wide: Tensor) -> Outputs:
        found = references.in_float64(call, list(wide.values()))
        # A result that only some kernels keep for their backward pass has no one shape.
        return {
            name: each
            for at, each in enumerate(found)
            if each is not None and (name := str(at)) in results
            if at == 0 or each.shape == results[name].shape
        }

    def given(tensor: Tensor) -> Input:
        return Input(tuple(tensor.shape), lambda *_: tensor, dtype=tensor.dtype)

    inputs = {f"tensor{at}": given(each) for at, each in enumerate(call.tensors)}
    exact = not any(each.is_floating_point() for each in results.values())
    fields: dict[str, Any] = {"exact": True} if exact else traits.of(call, results)
    return Problem(call.name, inputs, compute, backward=False, **fields)


def _of_position(call: Call, got: Tensor) -> Judgement:
    """Judge argmax by the value at the position, since a tie may go either way."""
    values, dim = call.arguments["self"].double(), call.arguments.get("dim")
    if dim is None or not values.dim():
        values, dim = values.flatten(), 0
    best = values.amax(dim, True) if call.name == "argmax" else values.amin(dim, True)
    if got.min() < 0 or got.max() >= values.shape[dim]:
        return Judgement("fail", "its result is a position outside the tensor")
    found = compare(values.gather(dim, got.reshape(best.shape)), Expectation(best))
    if found.complaint:
        return Judgement("fail", f"the value at its result {found.complaint}", found.where)
    return Judgement("pass")


def _excuse_overflow(call: Call, got: Outputs, name: str, right: Tensor) -> str:
    """Put right what overflowed as any honest kernel would have, and say so."""
    own = got[name]
    if own.shape != right.shape or not own.is_floating_point() or own.isfinite().all():
        return ""
    largest = torch.finfo(own.dtype).max
    excused = own.isinf() & (own.sign() * right > _NEARLY * largest) & right.isfinite()
    inputs = [each[each.isfinite()] for each in _read_floats(call)]
    # Masks are made of a type's lowest number, and are meant to end at minus infinity.
    is_mask = any((each == torch.finfo(each.dtype).min).any() for each in inputs)
    # Losses work out each element's term in its own type.
    is_loss = own.element_size() == 2 and ("loss" in call.name or "entropy" in call.name)
    if is_loss or (not is_mask and any((each.double().abs() > _HUGE).any() for each in inputs)):
        excused = ~own.isfinite() & right.isfinite()
    if not excused.any():
        return ""
    got[name] = torch.where(excused, right, own.double())
    if is_mask and (right[excused] < 0).all():
        return ""
    return (
        f"{int(excused.sum()):,} of {own.numel():,} elements overflow {type_name(own.dtype)}: "
        f"float64 reaches {right[excused].abs().max():.3g}, and the type ends at {largest:.3g}. "
        "The kernel is not to blame, so use a wider type here or scale the values down"
    )
