"""One problem in one type: its drawn inputs, its run on a device, and what float64 expects."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from apufleet_checks.cases import Trial
from apufleet_checks.devices import Device
from apufleet_checks.judging.blame import not_under_test
from apufleet_checks.judging.comparisons import Expectation
from apufleet_checks.judging.inputs import place
from apufleet_checks.judging.problems import Outputs, Problem, evaluate
from apufleet_checks.judging.tolerances import Nudging, least_squared_spread, squared_spread

Expectations = dict[str, Expectation]

# A result with fewer elements than this cannot average over its neighbours' moves, and so needs
# more of its own.
_FEW = 32
_SMALL_PROBLEM = 1 << 17


@dataclass
class Reference:
    """What float64 has said so far of a problem. Runs that share one get the same inputs."""

    seed: int
    values: Outputs = field(default_factory=dict)
    # By the number of nudged runs behind them.
    expectations: dict[int, Expectations] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return (1 + len(self.expectations)) * sum(each.nbytes for each in self.values.values())


class Run:
    @not_under_test("drawing the inputs")
    def __init__(
        self, trial: Trial, problem: Problem, dtype: torch.dtype, shared: Reference | None = None
    ) -> None:
        self.problem = problem
        self.dtype = dtype
        self._trial = trial
        self._reference = shared or Reference(trial.seed)
        self._is_shared = shared is not None
        self._generator = torch.Generator().manual_seed(shared.seed) if shared else trial.generator
        self._inputs = {
            name: each.draw(dtype, self._generator) for name, each in problem.inputs.items()
        }
        self._upstream: Outputs = {}
        trial.beat()

    def inputs_on(self, device: Device) -> Outputs:
        layouts = {name: each.layout for name, each in self.problem.inputs.items()}
        return {name: place(values, layouts[name], device) for name, values in self._inputs.items()}

    def on(self, device: Device) -> Outputs:
        """The results, left on the device."""

        def upstream(name: str, result: torch.Tensor) -> torch.Tensor:
            self._trial.beat()
            return device.put(self._gradient_into(name, result).to(result.dtype))

        results = evaluate(self.problem, self.problem.compute, self.inputs_on(device), upstream)
        self._trial.beat()
        return results

    def fetched_from(self, device: Device) -> Outputs:
        results = self.on(device)
        fetched = {name: device.fetch(result) for name, result in results.items()}
        if self._is_shared:
            # The next kernel gets this memory, where a right answer would hide a lost write.
            for result in results.values():
                result.fill_(math.nan)
        return fetched

    def expectations(self) -> Expectations:
        """The right values, with their whole tolerance."""
        return self._expectations(self._repeats()[-1])

    def estimates(self) -> Iterator[Expectations]:
        """Ever costlier estimates of `expectations`, and last the thing itself."""
        return map(self._expectations, self._repeats())

    @not_under_test("the float64 reference")
    def right_values(self) -> Outputs:
        self._reference.values = self._reference.values or self._in_float64(None)
        return self._reference.values

    def _inexact(self) -> Outputs:
        values = self.right_values().items()
        return {} if self.problem.exact else {n: v for n, v in values if v.is_floating_point()}

    def _repeats(self) -> tuple[int, ...]:
        """The nudged runs behind each estimate."""
        if not (inexact := self._inexact()):
            return (0,)
        if min(values.numel() for values in inexact.values()) < _FEW:
            return 0, 8 if self.problem.elements <= _SMALL_PROBLEM else 4
        # A GPU's larger results have more elements that could be unlucky.
        return (0, 1) if self.problem.even else (0, 1, self._trial.plan.sized(gpu=4, cpu=2))

    @not_under_test("the float64 reference")
    def _expectations(self, repeats: int) -> Expectations:
        known = self._reference.expectations
        if repeats not in known:
            spreads = self._squared_spreads(repeats)
            values = self.right_values().items()
            known[repeats] = {name: Expectation(each, spreads.get(name)) for name, each in values}
        return known[repeats]

    def _squared_spreads(self, repeats: int) -> Outputs:
        problem, expected = self.problem, self._inexact()
        size = problem.precision(self.dtype)
        moved: Outputs = {}
        for repeat in range(repeats):
            nudged = self._in_float64(
                Nudging(size, self._reference.seed + repeat, self._trial.beat)
            )
            for name, values in expected.items():
                move = nudged[name] - values
                moved[name] = moved[name].addcmul_(move, move) if repeat else move.square_()
        spreads = {}
        for name, values in expected.items():
            precision = problem.precision(self.dtype, name)
            if repeats:
                # Moves grow in step with the nudges, so one run serves sums of any length.
                mean_square = moved[name].mul_((precision / size) ** 2 / repeats)
                spreads[name] = squared_spread(mean_square, values, precision, self.dtype)
            else:
                spreads[name] = least_squared_spread(values, precision, self.dtype)
        return spreads

    def _in_float64(self, nudging: Nudging | None) -> Outputs:
        def widened(values: torch.Tensor) -> torch.Tensor:
            if not values.is_floating_point():
                return values.clone()
            wide = values.to(torch.float64, copy=True)
            return nudging.nudge(wide) if nudging else wide

        def upstream(name: str, result: torch.Tensor) -> torch.Tensor:
            return gradients[name] if nudging else widened(self._gradient_into(name, result))

        compute = self.problem.reference_for(self.dtype)
        tensors = {name: widened(values) for name, values in self._inputs.items()}
        if not nudging:
            results = evaluate(self.problem, compute, tensors, upstream)
            self._trial.beat()
            return results
        gradients = {name: widened(values) for name, values in self._upstream.items()}
        with nudging:
            return evaluate(self.problem, compute, tensors, upstream)

    @not_under_test("drawing the gradients")
    def _gradient_into(self, name: str, result: torch.Tensor) -> torch.Tensor:
        """Random, since equal gradients would hide any mix-up of elements."""
        if name not in self._upstream:
            drawn = torch.randn(result.shape, generator=self._generator)
            if drawn.numel() < _SMALL_PROBLEM or self.problem.exact:
                # A lone tiny gradient would underflow fp16 on its way back through a mean or a tie.
                drawn = drawn.double() + drawn.double().sign() / 2
            self._upstream[name] = drawn.to(self.dtype)
        return self._upstream[name]
