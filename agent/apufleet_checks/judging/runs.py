"""One problem in one type: its drawn inputs, its run on a device, and what float64 expects."""

import torch

from apufleet_checks.cases import Trial
from apufleet_checks.devices import Device
from apufleet_checks.judging.comparisons import Expectation
from apufleet_checks.judging.inputs import place
from apufleet_checks.judging.problems import Outputs, Problem, evaluate
from apufleet_checks.judging.tolerances import Nudging, squared_spread

# A result with fewer elements than this cannot average over its neighbours' moves, and so needs
# more of its own.
_FEW = 32
_SMALL_PROBLEM = 1 << 17


class Run:
    def __init__(self, trial: Trial, problem: Problem, dtype: torch.dtype) -> None:
        self.problem = problem
        self.dtype = dtype
        self._trial = trial
        self._inputs = {
            name: each.draw(dtype, trial.generator) for name, each in problem.inputs.items()
        }
        self._upstream: Outputs = {}
        trial.beat()

    def inputs_on(self, device: Device) -> Outputs:
        layouts = {name: each.layout for name, each in self.problem.inputs.items()}
        return {name: place(values, layouts[name], device) for name, values in self._inputs.items()}

    def on(self, device: Device) -> Outputs:
        """The results, left on the device."""

        def upstream(name: str, result: torch.Tensor) -> torch.Tensor:
            return device.put(self._gradient_into(name, result).to(result.dtype))

        results = evaluate(self.problem, self.problem.compute, self.inputs_on(device), upstream)
        self._trial.beat()
        return results

    def fetched_from(self, device: Device) -> Outputs:
        return {name: device.fetch(result) for name, result in self.on(device).items()}

    def expectations(self) -> dict[str, Expectation]:
        problem = self.problem
        expected = self._reference(None)
        inexact = [] if problem.exact else [n for n in expected if expected[n].is_floating_point()]
        if not inexact:
            return {name: Expectation(values) for name, values in expected.items()}
        size = problem.precision(self.dtype)
        if min(expected[name].numel() for name in inexact) < _FEW:
            repeats = 8 if problem.elements <= _SMALL_PROBLEM else 4
        else:
            # A GPU's larger results have more elements that could be unlucky.
            repeats = 1 if problem.even else self._trial.plan.sized(gpu=4, cpu=2)
        moved: Outputs = {}
        for repeat in range(repeats):
            nudged = self._reference(Nudging(size, self._trial.seed + repeat, self._trial.beat))
            for name in inexact:
                move = nudged[name] - expected[name]
                moved[name] = moved[name].addcmul_(move, move) if repeat else move.square_()
        spreads = {}
        for name in inexact:
            # Moves grow in step with the nudges, so one run serves sums of any length.
            precision = problem.precision(self.dtype, name)
            mean_square = moved[name].mul_((precision / size) ** 2 / repeats)
            spreads[name] = squared_spread(mean_square, expected[name], precision, self.dtype)
        return {name: Expectation(values, spreads.get(name)) for name, values in expected.items()}

    def _reference(self, nudging: Nudging | None) -> Outputs:
        def widened(values: torch.Tensor) -> torch.Tensor:
            if not values.is_floating_point():
                return values.clone()
            wide = values.to(torch.float64, copy=True)
            return nudging.nudge(wide) if nudging else wide

        def upstream(name: str, result: torch.Tensor) -> torch.Tensor:
            return gradients[name] if nudging else widened(self._gradient_into(name, result))

        compute = self.problem.reference or self.problem.compute
        tensors = {name: widened(values) for name, values in self._inputs.items()}
        if not nudging:
            results = evaluate(self.problem, compute, tensors, upstream)
            self._trial.beat()
            return results
        gradients = {name: widened(values) for name, values in self._upstream.items()}
        with nudging:
            return evaluate(self.problem, compute, tensors, upstream)

    def _gradient_into(self, name: str, result: torch.Tensor) -> torch.Tensor:
        """Random, since equal gradients would hide any mix-up of elements."""
        if name not in self._upstream:
            drawn = torch.randn(result.shape, generator=self._trial.generator)
            if drawn.numel() < _SMALL_PROBLEM or self.problem.exact:
                # A lone tiny gradient would underflow fp16 on its way back through a mean or a tie.
                drawn = drawn.double() + drawn.double().sign() / 2
            self._upstream[name] = drawn.to(self.dtype)
        return self._upstream[name]
