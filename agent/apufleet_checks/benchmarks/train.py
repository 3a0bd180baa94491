"""The `train` benchmark: whole steps of forward, backward and AdamW.

A batch is a few distinct examples, repeated equally often and shuffled. That costs the device the
same, and has the same mean loss, gradients and batch statistics as those few. So float64 can
verify a step at the timed size for the price of a tiny one.
"""

import copy
import dataclasses
import math
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from apufleet_checks.benchmarks import figures, peaks
from apufleet_checks.benchmarks.closeness import require_close, require_finite
from apufleet_checks.benchmarks.models import Model, PolicyValue, Transformer
from apufleet_checks.benchmarks.pilots import skip_if_over_share, skip_if_too_slow
from apufleet_checks.cases import Case, Failure, Plan, Skip, Trial
from apufleet_checks.devices import DTYPES, Device, fp32_precision
from apufleet_checks.judging.blame import not_under_test
from apufleet_checks.products import relative_tolerance
from apufleet_checks.timing import time_calls
from apufleet_checks.upstream.workarounds import run_or_work_around

# Raise it with any change that moves the figures, so that old ones are no longer compared.
_REVISION = "v1"
_RATE, _BETAS, _EPSILON, _DECAY = 1e-3, (0.9, 0.999), 1e-8, 0.01
# An update is seen through the rounding of its fp32 weight, which can be 10^4 times its size.
_UPDATE_TOLERANCE = 0.01
# Elements of the output that are compared at a time.
_CHUNK = 1 << 22
# The first, two samples and the one that is verified.
_FEWEST_STEPS = 4


def cases(plan: Plan) -> Iterator[Case]:
    params = plan.params
    for dtype in params["dtypes"]:
        if "cnn" in params["models"]:
            for norm in params["norms"]:
                cnn = PolicyValue(params["channels"], params["blocks"], norm)
                for batch in params["batches"]:
                    run = partial(_run_cnn, cnn, dtype, batch)
                    yield Case(f"cnn/{norm}/{dtype}/{batch}", run, compiles=plan.on_gpu)
        if "transformer" in params["models"]:
            decoder = Transformer(params["width"], params["layers"], params["context"])
            for batch in params["sequences"]:
                name = f"transformer/{dtype}/{batch}x{params['context']}"
                yield Case(name, partial(_run, decoder, dtype, batch))


class Training:
    """A copy of a network and a batch on a device, and the results of the latest step."""

    def __init__(
        self,
        model: Model,
        start: nn.Module,
        batch: list[Tensor],
        device: Device,
        dtype: torch.dtype,
    ) -> None:
        self.network = copy.deepcopy(start).to(device.place)
        self.optimizer = torch.optim.AdamW(
            self.network.parameters(), _RATE, _BETAS, _EPSILON, _DECAY
        )
        self.results: list[Tensor] = []
        self._loss = model.loss
        self._inputs, *self._targets = (device.put(each) for each in batch)
        # The weights stay in fp32.
        self._precision = (
            nullcontext
            if dtype == torch.float32
            else partial(torch.autocast, "cuda" if device.is_gpu else "cpu", dtype)
        )

    def step(self) -> None:
        self.results.clear()
        self.optimizer.zero_grad()
        with self._precision():
            output = self.network(self._inputs)
        loss = self._loss(output.float(), self._targets)
        loss.backward()
        self.optimizer.step()
        self.results += output.detach(), loss.detach()


def _run_cnn(model: PolicyValue, dtype: str, batch: int, trial: Trial) -> None:
    # Only BatchNorm leaves MIOpen, so that a convolution which raises the same error still fails.
    native = dataclasses.replace(model, native_batch_norm=True)
    run_or_work_around(
        trial, *(partial(_run, each, dtype, batch, trial) for each in (model, native))
    )


def _run(model: Model, dtype_name: str, batch: int, trial: Trial) -> None:
    if dtype_name == "fp16":
        raise Skip("training is timed in fp32 and under bf16 autocast, and not in fp16")
    dtype = DTYPES[dtype_name]
    distinct = max(count for count in range(1, model.distinct + 1) if batch % count == 0)
    # Backward costs twice what forward does.
    operations = 3 * model.operations * batch
    figures.begin(
        trial,
        device=4 * (batch * model.activations + 6 * model.weights),
        host=8 * (2 * distinct * model.activations + 8 * model.weights + 4 * _CHUNK),
    )
    skip_if_too_slow(trial, dtype, operations)
    with not_under_test("drawing the inputs"):
        start = model.build()
        examples = model.examples(distinct, trial.generator)
        order = torch.randperm(batch, generator=trial.generator) % distinct
    with fp32_precision(tf32=False):
        if batch > (few := trial.plan.sized(*model.pilot_batches)):
            small = [each[order[:few]] for each in examples]
            pilot = Training(model, start, small, trial.device, dtype)
            skip_if_over_share(trial, pilot.step, batch / few, _FEWEST_STEPS)
            del pilot
        training = Training(model, start, [each[order] for each in examples], trial.device, dtype)
        timing = time_calls(trial, training.step)
        _require_progress(trial.device, training, start)
        # Having learnt its few examples, it has gradients too small to judge. So the step that is
        # verified begins from the first weights again, with the moments that the timed ones left.
        training.network.load_state_dict(start.state_dict())
        moments = [
            {
                key: trial.device.fetch(value)
                for key, value in training.optimizer.state[each].items()
            }
            for each in training.network.parameters()
        ]
        training.step()
    _verify_gradients(trial, model, training, start, examples, order, dtype)
    _verify_update(trial, training, start, moments)
    units = batch * model.units_per_example
    peak = peaks.arithmetic(trial, dtype)
    definition = f"{_REVISION} {model.definition}"
    peak = peak and peak * units / operations
    figures.throughput(trial, timing, units, model.unit, peak, definition)
    trial.measure("parameters", sum(each.numel() for each in start.parameters()), "")


def _tolerance(model: Model, dtype: torch.dtype, batch: int) -> float:
    # A weight's gradient sums over the batch. Matrix units add 16 half products at a time.
    terms = batch * model.positions
    terms = max(terms, model.weights // model.depth) if dtype == torch.float32 else terms // 16
    # The errors add up like a random walk, through each layer and its norm, there and back.
    return math.sqrt(4 * model.depth) * relative_tolerance(dtype, terms)


def _require_progress(device: Device, training: Training, start: nn.Module) -> None:
    require_finite("loss after the timed steps", device.fetch(training.results[1]))
    trained = training.network.named_parameters()
    for (name, weight), first in zip(trained, start.parameters(), strict=True):
        fetched = device.fetch(weight.detach())
        require_finite(f"weight {name} after the timed steps", fetched)
        if torch.equal(fetched, first):
            raise Failure(f"the timed steps left weight {name} as it was")


def _verify_gradients(
    trial: Trial,
    model: Model,
    training: Training,
    start: nn.Module,
    examples: list[Tensor],
    order: Tensor,
    dtype: torch.dtype,
) -> None:
    tolerance = _tolerance(model, dtype, len(order))
    with not_under_test("the float64 reference"):
        reference = copy.deepcopy(start).double()
        for layer in reference.modules():
            layer.register_forward_hook(lambda *_: trial.beat())
        inputs, *targets = (e.double() if e.is_floating_point() else e for e in examples)
        expected = reference(inputs)
        expected_loss = model.loss(expected, targets)
        expected_loss.backward()
    fetch, (output, loss) = trial.device.fetch, training.results
    rows = max(1, _CHUNK // expected[0].numel())
    for got, picked in zip(output.split(rows), order.split(rows), strict=True):
        require_close("output", fetch(got), expected.detach()[picked], tolerance)
        trial.beat()
    require_close("loss", fetch(loss), expected_loss.detach(), tolerance)
    trained = training.network.named_parameters()
    for (name, weight), right in zip(trained, reference.parameters(), strict=True):
        compare = partial(require_close, f"gradient of {name}", fetch(_grad(weight)), _grad(right))
        try:
            compare(tolerance)
        except Failure:
            if dtype == torch.float32 or weight.dim() != 4:
                raise
            # Some honest convolutions add each example's share to a running sum in the half type.
            compare(tolerance + math.sqrt(len(order)) * torch.finfo(dtype).eps / 2)
            trial.warnings[:] = [
                f"the gradient of {name} is imprecise, as if summed over the batch in bf16; "
                "a smaller batch or fp32 avoids that"
            ]
        trial.beat()


def _verify_update(
    trial: Trial, training: Training, start: nn.Module, moments: list[dict[str, Tensor]]
) -> None:
    """AdamW in float64 from the device's own gradient, so that only the optimiser is judged."""
    fetch, trained = trial.device.fetch, training.network.named_parameters()
    for (name, weight), first, state in zip(trained, start.parameters(), moments, strict=True):
        gradient, after = fetch(_grad(weight)), fetch(weight.detach())
        with not_under_test("the float64 reference"):
            gradient, before = gradient.double(), first.detach().double()
            step = float(state["step"]) + 1
            mean, square = (
                (beta * state[key].double() + (1 - beta) * gradient**power) / (1 - beta**step)
                for key, beta, power in zip(("exp_avg", "exp_avg_sq"), _BETAS, (1, 2), strict=True)
            )
            expected = -_RATE * (_DECAY * before + mean / (square.sqrt() + _EPSILON))
            moved = after.double() - before
        require_close(f"AdamW update of {name}", moved, expected, _UPDATE_TOLERANCE)
        trial.beat()


def _grad(weight: Tensor) -> Tensor:
    if weight.grad is None:
        raise Failure("backward left a weight without a gradient")
    return weight.grad
