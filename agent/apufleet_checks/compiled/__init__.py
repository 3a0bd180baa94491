"""The `compile` check: small models under torch.compile, and replayed from a GPU's graph."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from apufleet_checks import devices
from apufleet_checks.cases import Case, Plan, Skip, Trial
from apufleet_checks.judging.problems import Compute, Problem
from apufleet_checks.judging.verdicts import Judged
from apufleet_checks.numerics import models

# How torch and Triton say that a tool is missing, or that this Python is too new for them.
_NO_COMPILER = "|".join(
    (
        r"No working C\+\+ compiler found",
        "Failed to find C compiler",
        "Cannot find a working triton installation",
        "too old to be supported by the triton GPU compiler",
        r"Python\.h: No such file",
        r"omp\.h.{0,3} (No such file|file not found)",
        "No module named 'setuptools'",
        r"(Dynamo|torch\.compile) is not supported",
    )
)


def _under_inductor(compute: Compute, **tensors: Tensor) -> Tensor:
    def traced(tensors: dict[str, Tensor]) -> tuple[object, bool]:
        return compute(**tensors), torch.compiler.is_compiling()

    # Dynamo counts compilations by code object, and gives up on one after eight.
    torch.compiler.reset()
    # One process, so that no pool of compilers competes with the host's users.
    function = torch.compile(traced, fullgraph=True, dynamic=False, options={"compile_threads": 1})
    result, compiled = function(tensors)
    if not compiled:
        raise Skip("torch.compile is switched off for this runtime")
    assert isinstance(result, Tensor)
    return result


def _replayed(compute: Compute, **tensors: Tensor) -> Tensor:
    """Captured on other values, so that a replay which does nothing is wrong."""

    def positional(*given: Tensor) -> Tensor:
        result = compute(**dict(zip(tensors, given, strict=True)))
        assert isinstance(result, Tensor)
        return result

    others = [each.detach().flip(0).requires_grad_(each.requires_grad) for each in tensors.values()]
    result: Tensor = devices.graphed(positional, *others)(*tensors.values())
    return result


@dataclass(frozen=True)
class OnGpu(Judged):
    def __call__(self, trial: Trial) -> None:
        if not trial.device.is_gpu:
            raise Skip("only a GPU captures graphs")
        super().__call__(trial)


def _alone(problem: Problem, _: object) -> list[Problem]:
    return [problem]


def cases(plan: Plan) -> Iterator[Case]:
    for label, kind, way in (("inductor", Judged, _under_inductor), ("graph", OnGpu, _replayed)):
        for name, network in models.sized_networks(plan).items():
            eager = models.gradients(f"{name} under {label}", network)
            problem = replace(
                eager,
                compute=partial(way, eager.compute),
                reference=eager.compute,
                cpu_context=False,
                refusals=_NO_COMPILER,
            )
            for dtype in plan.params["dtypes"]:
                run = kind(partial(_alone, problem), dtype)
                yield Case(f"{label}/{name}/{dtype}", run, compiles=kind is Judged)
