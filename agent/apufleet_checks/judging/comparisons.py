"""One result against its reference: by how much it is off and, if it is wrong, where."""

import math
from dataclasses import dataclass

import torch

from apufleet_checks.judging.blame import not_under_test
from apufleet_checks.judging.tolerances import WORST_SPREADS, overall_limit

# The sizes of waves and tiles, in which a broken kernel's pattern tends to repeat.
_PERIODS = (2, 4, 8, 16, 32, 64, 128, 256)


@dataclass(frozen=True)
class Expectation:
    values: torch.Tensor
    # None if the result must be exact.
    squared_spread: torch.Tensor | None = None


@dataclass(frozen=True)
class Comparison:
    # The share of the tolerance that was used, by the worst element or by all, whichever is more.
    used: float
    # The rest is only for a result that is wrong.
    complaint: str = ""
    where: str = ""
    wrong_share: float = 0


@not_under_test("the comparison")
def relative_error(got: torch.Tensor, expected: torch.Tensor) -> float:
    """In the root mean square."""
    size = float(torch.linalg.vector_norm(expected.double()))
    return float(torch.dist(got.double(), expected.double())) / size if size else 0.0


@not_under_test("the comparison")
def compare(got: torch.Tensor, expectation: Expectation) -> Comparison:
    expected, spread = expectation.values, expectation.squared_spread
    if got.shape != expected.shape:
        return Comparison(math.inf, f"has shape {list(got.shape)} for {list(expected.shape)}")
    if spread is None:
        got = got.to(expected.dtype)
        if torch.equal(got, expected) or not (wrong := ~_same(got, expected)).any():
            return Comparison(0)
        index = _index(int(wrong.flatten().double().argmax()), wrong.shape)
        found = f"{list(index)} is {got[index].item()} and should be {expected[index].item()}"
        return _wrong(math.inf, found, got, wrong)
    if not got.numel():
        return Comparison(0)
    squares = got.to(torch.float64, copy=True).sub_(expected).square_().div_(spread)
    if not (mean := float(squares.mean())) < math.inf:
        squares[_same(got.double(), expected)] = 0
        mean = float(squares.nan_to_num_(math.inf, math.inf).mean())
    worst = math.sqrt(float(squares.amax())) / WORST_SPREADS
    overall = math.sqrt(mean) / overall_limit(got.numel())
    if worst > 1:
        index = _index(int(squares.argmax()), squares.shape)
        allowed = WORST_SPREADS * math.sqrt(float(spread[index]))
        should = f"{expected[index]:.8g} ± {allowed:.2g}"
        found = f"{list(index)} is {got[index]:.8g} and should be {should}"
        return _wrong(max(worst, overall), found, got, squares > WORST_SPREADS**2)
    if overall > 1:
        complaint = (
            f"is imprecise throughout: its relative error of {relative_error(got, expected):.2g} "
            f"is {overall:.3g} times the tolerance"
        )
        return Comparison(overall, complaint, "spread over the whole result", 1)
    return Comparison(max(worst, overall))


def _same(got: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    return (got == expected) | (got.isnan() & expected.isnan())


def _index(flat: int, shape: torch.Size) -> tuple[int, ...]:
    index: list[int] = []
    for size in reversed(shape):
        flat, at = divmod(flat, size)
        index.insert(0, at)
    return tuple(index)


def _wrong(used: float, example: str, got: torch.Tensor, wrong: torch.Tensor) -> Comparison:
    values = got.double()[wrong]
    count, total = len(values), wrong.numel()
    kinds = {"NaN": values.isnan(), "infinite": values.isinf(), "zero": values == 0}
    notes = [f"{int(n):,} {kind}" for kind, mask in kinds.items() if (n := mask.double().sum())]
    if count > 1 and not notes and float(values.min()) == float(values.max()):
        notes.append(f"all {float(values[0]):.8g}")
    aside = f" ({', '.join(notes)})" if notes else ""
    complaint = f"has {count:,} of {total:,} elements wrong{aside}: {example}"
    where = "; ".join(_along(wrong, dim) for dim in range(wrong.dim())) or "the only element"
    return Comparison(used, complaint, where, count / total)


def _along(wrong: torch.Tensor, dim: int) -> str:
    """Which positions of one dimension hold a wrong element."""
    size = wrong.shape[dim]
    per_position = wrong.double().movedim(dim, 0).reshape(size, -1).sum(1)
    hit: list[int] = per_position.nonzero().flatten().tolist()
    if len(hit) == size:
        return f"dim {dim}: all {size:,}"
    if len(hit) <= 4:
        return f"dim {dim}: {', '.join(map(str, hit))} of {size:,}"
    span = f"{hit[0]:,} to {hit[-1]:,}"
    if len(hit) == hit[-1] - hit[0] + 1:
        return f"dim {dim}: {span} of {size:,}"
    for period in _PERIODS:
        lanes = {position % period for position in hit}
        low, high = min(lanes), max(lanes)
        if high - low < period / 2 and len(hit) >= 2 * len(lanes) + 4:
            lane = str(low) if low == high else f"{low} to {high}"
            return f"dim {dim}: {len(hit):,} of {size:,}, {span}, all at {lane} modulo {period}"
    return f"dim {dim}: {len(hit):,} of {size:,}, scattered over {span}"
