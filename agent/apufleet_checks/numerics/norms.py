"""Layer, RMS, group and batch norm, with the gradients of their weights and biases."""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from apufleet_checks.cases import Case, Plan, Trial
from apufleet_checks.judging.inputs import Input, Layout, Shape, Values, normal, uniform
from apufleet_checks.judging.problems import Compute, Outputs, Problem
from apufleet_checks.judging.verdicts import Judged, in_each_dtype
from apufleet_checks.numerics.shapes import draw_layout, draw_rows

_EPS = 1e-5
_USUAL = normal(1, 0.25)
_MAGNITUDES = (
    # Squares overflow fp16.
    normal(500),
    # A variance taken as E[x²] - E[x]² cancels.
    normal(1, 30),
    # The variance is near epsilon, so leaving that out shows.
    normal(0.004),
)
Build = Callable[..., Problem]


def _norm(op: str, compute: Compute, x: Input, channels: int, group: int, **more: Input) -> Problem:
    """`group` is the number of elements that share a mean."""
    rows = math.prod(x.shape) // channels
    inputs = {"x": x, "weight": Input((channels,), uniform(0.5, 1.5)), **more}
    length = dict.fromkeys(("output", "grad x", "mean", "variance"), group)
    length |= dict.fromkeys(("grad weight", "grad bias"), rows + group)
    return Problem(op, inputs, compute, length=length, half_roundings=1.5)


def layer(
    on_gpu: bool, shape: Shape, layout: Layout = "contiguous", values: Values = _USUAL
) -> Problem:
    def compute(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return functional.layer_norm(x, shape[-1:], weight, bias, _EPS)

    x, width = Input(shape, values, layout), shape[-1]
    problem = _norm("layer_norm", compute, x, width, width, bias=Input((width,)))
    # torch's CPU kernel adds up these over the rows in the input's type. A GPU's must not.
    return problem if on_gpu else replace(problem, summed_in_half=("grad weight", "grad bias"))


def rms(shape: Shape, layout: Layout = "contiguous", values: Values = _USUAL) -> Problem:
    def compute(x: Tensor, weight: Tensor) -> Tensor:
        # torch 2.4 and 2.5 square in the input's type, which overflows fp16 on any device.
        if torch.__version__ < "2.6" and x.dtype == torch.float16:
            return compute(x.float(), weight.float()).half()
        return functional.rms_norm(x, list(shape[-1:]), weight, _EPS)

    return _norm("rms_norm", compute, Input(shape, values, layout), shape[-1], shape[-1])


def group(
    shape: Shape, layout: Layout = "contiguous", values: Values = _USUAL, groups: int = 4
) -> Problem:
    def compute(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return functional.group_norm(x, groups, weight, bias, _EPS)

    x, size = Input(shape, values, layout), math.prod(shape[1:]) // groups
    return _norm(f"group_norm/{groups}", compute, x, shape[1], size, bias=Input(shape[1:2]))


def batch(
    training: bool, shape: Shape, layout: Layout = "contiguous", values: Values = _USUAL
) -> Problem:
    def compute(x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, var: Tensor) -> Outputs:
        mean, var = mean.clone(), var.clone()
        output = functional.batch_norm(x, mean, var, weight, bias, training, 0.5, _EPS)
        return {"output": output, "mean": mean, "variance": var}

    # As under autocast, only the activations are half. That is also what MIOpen takes.
    def each_channel(values: Values, grad: bool) -> Input:
        return Input(shape[1:2], values, grad=grad, dtype=torch.float32)

    return _norm(
        f"batch_norm training={training}",
        compute,
        Input(shape, values, layout),
        shape[1],
        math.prod(shape) // shape[1],
        weight=each_channel(uniform(0.5, 1.5), True),
        bias=each_channel(normal(), True),
        mean=each_channel(normal(), False),
        var=each_channel(uniform(0.5, 2), False),
    )


@dataclass(frozen=True)
class TrainingBatchNorm(Judged):
    """MIOpen is known to be unable to build this kernel for gfx1151. A wrong value still fails."""

    def __call__(self, trial: Trial) -> None:
        try:
            super().__call__(trial)
        except RuntimeError as error:
            known = "miopenStatusUnknownError" in str(error) or "HIPRTC_ERROR" in str(error)
            if not known or not trial.device.architecture.startswith("gfx115"):
                raise
            torch.backends.cudnn.enabled = False
            try:
                super().__call__(trial)
            finally:
                torch.backends.cudnn.enabled = True
            trial.details["source"] = "https://github.com/ROCm/rocm-libraries/issues/2169"
            trial.warnings.append(
                f"MIOpen cannot build BatchNorm's training kernel ({str(error).splitlines()[0]}); "
                "use GroupNorm, or set torch.backends.cudnn.enabled = False, which is right here"
            )


def _other_arguments() -> Iterator[Problem]:
    """With no weights, and an epsilon that is not the default and is as large as the variance."""
    norms: dict[str, Compute] = {
        "layer_norm": lambda x: functional.layer_norm(x, x.shape[1:], eps=0.5),
        "rms_norm": lambda x: functional.rms_norm(x, list(x.shape[1:]), eps=0.5),
        "group_norm": lambda x: functional.group_norm(x, 2, eps=0.5),
        "instance_norm": lambda x: functional.instance_norm(x, eps=0.5),
    }
    for name, compute in norms.items():
        inputs = {"x": Input((3, 8, 33), _USUAL)}
        yield Problem(f"{name} eps=0.5", inputs, compute, length=8 * 33, half_roundings=1.5)


def _drawn_rows(plan: Plan, build: Build, rng: random.Random) -> Iterator[Problem]:
    for _ in range(2):
        yield build(draw_rows(rng, plan.sized(1 << 22, 1 << 15), least_width=8), draw_layout(rng))


def _drawn_images(build: Build, rng: random.Random) -> Iterator[Problem]:
    """From a small set, since MIOpen compiles a kernel for each."""
    side = rng.choice((3, 7, 16, 19))
    shape = (rng.choice((2, 5)), rng.choice((8, 36, 64)), side, side)
    yield build(shape, rng.choice(("contiguous", "channels_last")))


def cases(plan: Plan) -> Iterator[Case]:
    sized = plan.sized
    by_row: dict[str, Build] = {"layer": partial(layer, plan.on_gpu), "rms": rms}
    for name, build in by_row.items():
        groups = {
            # The kernel for the weights' gradients is chosen by the number of rows.
            "rows": [
                build(shape)
                for shape in ((1, 768), (64, 256), (512, sized(768, 72)), (4096, sized(1024, 66)))
            ],
            "tall": [build((70_000, sized(64, 16 if name == "layer" else 2)))],
            "widths": [build((5, width)) for width in (8, 33, 64, 1000, 4096, 8195)],
            "layouts": [build((2, 40, 72), each) for each in ("transposed", "strided", "padded")],
            "magnitudes": [build((40, 130), values=values) for values in _MAGNITUDES],
        }
        for label, problems in groups.items():
            yield from in_each_dtype(plan, f"{name}-{label}", problems, brief=label == "layouts")
        yield from in_each_dtype(plan, f"{name}-drawn", partial(_drawn_rows, plan, build))
    yield from in_each_dtype(plan, "other-arguments", _other_arguments())
    images: dict[str, Build] = {
        "group": group,
        "batch-eval": partial(batch, False),
        "batch-train": partial(batch, True),
    }
    for name, make in images.items():
        groups = {
            "small": [
                make((3, 32, 7, 7)),
                make((40, 68)),
                make((2, 36, 33)),
                make((2, 8, 3, 5, 4)),
            ],
            "large": [
                make(sized((16, 8, 160, 160), (2, 4, 96, 97))),
                make((sized(4096, 520), 8, 4)),
            ],
            "layouts": [make((3, 32, 9, 8), each) for each in ("channels_last", "strided")],
            "magnitudes": [make((3, 32, 7, 7), values=values) for values in _MAGNITUDES],
        }
        if name == "group":
            groups["counts"] = [group((2, 32, 6, 5), groups=count) for count in (1, 32)]
        listed = [
            case
            for label, problems in groups.items()
            for case in in_each_dtype(plan, f"{name}-{label}", problems, brief=label == "small")
        ]
        for case in (*listed, *in_each_dtype(plan, f"{name}-drawn", partial(_drawn_images, make))):
            assert isinstance(case.run, Judged)
            tolerant = TrainingBatchNorm(case.run.problems, case.run.dtype)
            yield replace(case, run=tolerant) if name == "batch-train" else case
