"""The `attention-speed` benchmark: each back end's causal attention, forward and backward."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor
from torch.nn import functional

from apufleet_checks.attention import backends
from apufleet_checks.benchmarks import figures, peaks
from apufleet_checks.benchmarks.closeness import require_close, require_finite
from apufleet_checks.benchmarks.pilots import skip_if_too_slow
from apufleet_checks.cases import Case, Failure, Plan, Trial
from apufleet_checks.devices import DTYPES
from apufleet_checks.judging.blame import not_under_test
from apufleet_checks.products import relative_tolerance
from apufleet_checks.timing import Timing, time_calls

# Raise it with any change that moves the figures, so that old ones are no longer compared.
_REVISION = "v1"
# The queries that are verified: one from each of this many stretches, and the last few.
_STRETCHES = 64
_LAST = 16
# Two products in a row, each way, with the weights rounded in between.
_PRODUCTS = 4


def cases(plan: Plan) -> Iterator[Case]:
    params = plan.params
    first = (params["backends"][0], "forward", params["dtypes"][0], min(params["lengths"]))
    passes = ("forward", "backward")
    for each in product(params["backends"], passes, params["dtypes"], params["lengths"]):
        backend, way, dtype, length = each
        run = Attention(backend, way == "backward", DTYPES[dtype], length)
        yield Case("/".join(map(str, each)), run, brief=each == first)


@dataclass(frozen=True)
class Attention:
    backend: str
    backward: bool
    dtype: torch.dtype
    length: int

    def __call__(self, trial: Trial) -> None:
        heads, head = trial.plan.params["heads"], trial.plan.params["head_size"]
        shape = (1, heads, self.length, head)
        # Two products forward and four backward, of which the mask leaves half. What a kernel
        # recomputes or throws away is not counted.
        operations = (4 if self.backward else 2) * heads * self.length**2 * head
        self._begin(trial, heads, head)
        skip_if_too_slow(trial, self.dtype, operations)
        *inputs, upstream = (
            torch.randn(shape, generator=trial.generator).to(self.dtype) for _ in range(4)
        )
        leaves = [trial.device.put(each).requires_grad_(self.backward) for each in inputs]
        with backends.only(self.backend):
            if self.backward:
                timing = self._backward(trial, leaves, inputs, upstream)
            else:
                timing = self._forward(trial, leaves, inputs)
        peak = peaks.arithmetic(trial, self.dtype)
        definition = f"{_REVISION} heads={heads} head_size={head}"
        figures.throughput(trial, timing, operations, "FLOP/s", peak, definition)

    def _begin(self, trial: Trial, heads: int, head: int) -> None:
        tokens = heads * self.length
        # Math holds several fp32 copies of the scores, and a mask.
        scores = (heads * (5 if self.backward else 3) + 2) * self.length**2 * 4
        device = 16 * tokens * head * 4 + (scores if self.backend == "math" else 0)
        figures.begin(trial, device, host=8 * tokens * (12 * head + 5 * (_STRETCHES + _LAST)))

    def _attend_watched(self, trial: Trial, leaves: Sequence[Tensor]) -> Tensor:
        """Skips with torch's reason if the back end declines. Too slow to be a sample."""
        dispatch = backends.Dispatch((self.backend,))
        output = dispatch(*leaves, is_causal=True)
        trial.details["backend"] = ran = dispatch.ran[0] if dispatch.ran else "no known back end"
        if ran != self.backend:
            raise Failure(f"only {self.backend} was permitted, but {ran} ran")
        return output

    def _forward(self, trial: Trial, leaves: Sequence[Tensor], inputs: Sequence[Tensor]) -> Timing:
        q, k, v = leaves
        latest: list[Tensor] = []

        def attend() -> None:
            if not latest:
                latest.append(self._attend_watched(trial, leaves))
                return
            latest.clear()
            latest.append(functional.scaled_dot_product_attention(q, k, v, is_causal=True))

        timing = time_calls(trial, attend, prepare=lambda: _spoil(latest))
        rows = self._rows(trial)
        output = trial.device.fetch(latest[0])
        require_finite("output", output)
        expected = _reference(rows, *(each.double() for each in inputs))
        require_close("output", output[:, :, rows], expected, self._tolerance(q))
        return timing

    def _backward(
        self, trial: Trial, leaves: Sequence[Tensor], inputs: Sequence[Tensor], upstream: Tensor
    ) -> Timing:
        device, tolerance = trial.device, self._tolerance(upstream)
        output = self._attend_watched(trial, leaves)
        dense = device.put(upstream)
        latest: list[Tensor] = []

        def differentiate(gradient: Tensor = dense) -> None:
            latest.clear()
            latest.extend(torch.autograd.grad(output, leaves, gradient, retain_graph=True))

        timing = time_calls(trial, differentiate, prepare=lambda: _spoil(latest))
        timed = [device.fetch(each) for each in latest]
        # The gradient of a key depends on every later query. So the timed result is compared at
        # the last keys, and all keys after one more call, in which only the chosen rows count.
        rows = self._rows(trial)
        sparse = torch.zeros_like(upstream).index_copy_(2, rows, upstream[:, :, rows])
        differentiate(device.put(sparse))
        wide = [each.double().requires_grad_() for each in inputs]
        with not_under_test("the float64 reference"):
            flowing = upstream[:, :, rows].double()
            expected = torch.autograd.grad(_reference(rows, *wide), wide, flowing)
        for name, got, again, right in zip("qkv", timed, latest, expected, strict=True):
            what, known = f"gradient of {name}", rows if name == "q" else rows[-_LAST:]
            require_finite(what, got)
            require_close(what, got[:, :, known], right[:, :, known], tolerance)
            require_close(what, device.fetch(again), right, tolerance)
            trial.beat()
        return timing

    def _rows(self, trial: Trial) -> Tensor:
        stretch = -(-self.length // _STRETCHES)
        starts = torch.arange(0, self.length, stretch)
        drawn = starts + torch.randint(stretch, starts.shape, generator=trial.generator)
        last = torch.arange(self.length - _LAST, self.length)
        return torch.cat([drawn[drawn < self.length - _LAST], last])

    def _tolerance(self, operand: Tensor) -> float:
        return _PRODUCTS * relative_tolerance(self.dtype, max(operand.shape[-2:]))


def _spoil(results: Sequence[Tensor]) -> None:
    """The next call gets the same memory, and must not be saved by what is left in it."""
    for result in results:
        result.fill_(torch.nan)


@not_under_test("the float64 reference")
def _reference(rows: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    scores = q[:, :, rows] @ k.mT * q.shape[-1] ** -0.5
    future = torch.arange(k.shape[2]) > rows[:, None]
    output: Tensor = scores.masked_fill(future, -torch.inf).softmax(-1) @ v
    return output
