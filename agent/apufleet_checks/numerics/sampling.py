"""The device's random numbers: their distribution, their independence and their seeding.

An honest generator fails one of these tests less than once in a hundred million.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from apufleet_checks import devices
from apufleet_checks.cases import Case, Failure, Plan, Trial
from apufleet_checks.devices import DTYPES
from apufleet_checks.judging.blame import not_under_test

# In units of 1/√n: for Kolmogorov's distance, and for a mean or one of n correlations.
_DISTANCE, _DEVIATIONS = 3.5, 8.0


@dataclass(frozen=True)
class Draw:
    # Takes a tensor of ones on the device, of the size and type wanted.
    make: Callable[[Tensor], Tensor]
    # Points, and the share of the values that should lie at or below each.
    cdf: Callable[[], tuple[Tensor, Tensor]]
    mean: float
    variance: float
    # The only values allowed, where they are few.
    support: tuple[float, ...] = ()
    low: float = -math.inf
    high: float = math.inf


def _quantiles(inverse: Callable[[Tensor], Tensor]) -> Callable[[], tuple[Tensor, Tensor]]:
    def cdf() -> tuple[Tensor, Tensor]:
        shares = torch.arange(1, 64, dtype=torch.float64) / 64
        return inverse(shares), shares

    return cdf


def _discrete(make: Callable[[Tensor], Tensor], chances: dict[float, float]) -> Draw:
    def cdf() -> tuple[Tensor, Tensor]:
        points, each = torch.tensor(list(chances.items()), dtype=torch.float64).T
        return points.contiguous(), each.cumsum(0)

    mean = sum(value * chance for value, chance in chances.items())
    variance = sum((value - mean) ** 2 * chance for value, chance in chances.items())
    return Draw(make, cdf, mean, variance, tuple(chances))


def _tokens(ones: Tensor) -> Tensor:
    weights = ones[:4] * torch.arange(1, 5, device=ones.device)
    return torch.multinomial(weights.expand(len(ones), 4), 1).flatten()


DRAWS = {
    "uniform": Draw(torch.rand_like, _quantiles(lambda p: p), 0.5, 1 / 12, low=0, high=1),
    "normal": Draw(torch.randn_like, _quantiles(torch.special.ndtri), 0, 1, low=-9, high=9),
    "exponential": Draw(
        lambda ones: torch.empty_like(ones).exponential_(),
        _quantiles(lambda p: -(-p).log1p()),
        mean=1,
        variance=1,
        low=0,
    ),
    "integers": _discrete(
        lambda ones: torch.randint_like(ones, 10), {float(value): 0.1 for value in range(10)}
    ),
    "bernoulli": _discrete(lambda ones: torch.bernoulli(ones / 4), {0: 0.75, 1: 0.25}),
    "dropout": _discrete(lambda ones: functional.dropout(ones, 0.75), {0: 0.75, 4: 0.25}),
    "multinomial": _discrete(_tokens, {0: 0.1, 1: 0.2, 2: 0.3, 3: 0.4}),
}


@dataclass(frozen=True)
class Sampled:
    name: str
    dtype: str

    def on(self, trial: Trial) -> Tensor:
        count = trial.plan.sized(1 << 21, 1 << 15) + 3
        ones = torch.ones(count, dtype=DTYPES[self.dtype], device=trial.device.place)
        return DRAWS[self.name].make(ones)

    def __call__(self, trial: Trial) -> None:
        first, second = (trial.device.fetch(self.on(trial)).double() for _ in range(2))
        devices.seed_all(trial.seed, trial.device)
        again = trial.device.fetch(self.on(trial)).double()
        trial.details["op"] = f"{self.name}({len(first):,}) in {self.dtype}"
        # Two calls in a row are one stream, so a call that repeats the last shows as a correlation.
        complaint = _complaint(DRAWS[self.name], torch.cat([first, second]), DTYPES[self.dtype])
        if not complaint and not torch.equal(first, again):
            complaint = "the same seed gave other numbers"
        if complaint:
            raise Failure(f"{trial.details['op']}: {complaint}")
        del trial.details["op"]


@not_under_test("the statistical tests")
def _complaint(draw: Draw, values: Tensor, dtype: torch.dtype) -> str:
    # A generator may work at the precision of the type that it fills.
    grain, noise = torch.finfo(dtype).eps, 1 / math.sqrt(len(values))
    allowed = values.isfinite() & (values >= draw.low) & (values <= draw.high)
    if draw.support:
        allowed = torch.isin(values, torch.tensor(draw.support, dtype=torch.float64))
    if not allowed.all():
        return f"it gave {float(values[~allowed][0])}, which is impossible"
    points, shares = draw.cdf()
    below = torch.bucketize(values, points).bincount(minlength=len(points)).double().cumsum(0)
    gaps = (below[: len(points)] / len(values) - shares).abs()
    if gaps.max() > _DISTANCE * noise + grain:
        at = int(gaps.argmax())
        found = float(below[at]) / len(values)
        return f"{found:.2%} of the values are at most {points[at]:.3g}, for {shares[at]:.2%}"
    standard = (values - draw.mean) / math.sqrt(draw.variance)
    if abs(mean := float(standard.mean())) > _DEVIATIONS * noise + 4 * grain:
        return f"its mean is {mean:.3g} standard deviations off"
    squares = standard.square()
    slack = _DEVIATIONS * noise * float(squares.std()) + 8 * grain
    if abs((ratio := float(squares.mean())) - 1) > slack:
        return f"its variance is {ratio:.4g} times what it should be"
    # Padded to a power of two, which is quick, and far enough that no lag wraps around.
    spectrum = torch.fft.rfft(standard - mean, 1 << (len(values) * 3 // 2).bit_length())
    by_lag = torch.fft.irfft(spectrum.abs().square())[1 : len(values) // 2 + 1].abs() / len(values)
    if by_lag.max() > _DEVIATIONS * noise + grain:
        lag = int(by_lag.argmax()) + 1
        return f"values {lag:,} apart are correlated, by {float(by_lag.max()):.2g}"
    return ""


@dataclass(frozen=True)
class Permuted:
    def on(self, trial: Trial) -> Tensor:
        return torch.randperm(trial.plan.sized(1_000_003, 40_003), device=trial.device.place)

    def __call__(self, trial: Trial) -> None:
        order = trial.device.fetch(self.on(trial)).double()
        places = torch.arange(count := len(order), dtype=torch.float64)
        if not torch.equal(order.sort().values, places):
            raise Failure(
                f"randperm({count:,}) has {count - len(order.unique()):,} repeated values"
            )
        for what, pair in (("places", (order, places)), ("neighbours", (order[1:], order[:-1]))):
            if abs(found := float(torch.stack(pair).corrcoef()[0, 1])) > _DEVIATIONS / count**0.5:
                raise Failure(f"randperm({count:,}) is correlated with its {what}, by {found:.2g}")


def cases(plan: Plan) -> Iterator[Case]:
    for name in DRAWS:
        for dtype in plan.params["dtypes"]:
            yield Case(f"{name}/{dtype}", Sampled(name, dtype), brief=name == "normal")
    yield Case("permutation", Permuted())
