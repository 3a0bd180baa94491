"""The `compile` check: small models under torch.compile, and replayed from a GPU's graph."""

import sys
import threading
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from apufleet_checks import devices
from apufleet_checks.cases import Case, Plan, Skip, Trial
from apufleet_checks.judging.problems import Compute, Outputs, Problem
from apufleet_checks.judging.verdicts import Judged
from apufleet_checks.numerics import models
from apufleet_checks.numerics.networks import Network

_WATCH_SECONDS = 0.2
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


def _step(network: Network, **tensors: Tensor) -> Outputs:
    """Forward and backward in one function, so that one graph can hold both."""
    weights = {name: tensors[name].detach().requires_grad_() for name in network.weights}
    logits = network.forward(weights, tensors)
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    loss = functional.cross_entropy(wide, tensors["target"], reduction="sum")
    gradients = torch.autograd.grad(loss, list(weights.values()))
    named = {f"grad {name}": each for name, each in zip(weights, gradients, strict=True)}
    return {"output": logits.detach(), **named}


def _replayed(network: Network, **tensors: Tensor) -> Outputs:
    """Captured on other values, so that a replay which does nothing is wrong."""
    others = {name: each.flip(0) for name, each in tensors.items()}
    return devices.graphed(partial(_step, network), others)(**tensors)


def _watch(trial: Trial, thread: int, stop: threading.Event) -> None:
    """Beat while that thread moves on or waits for a compiler, and so not if it has hung."""
    last = None
    while not stop.wait(_WATCH_SECONDS):
        frame = sys._current_frames()[thread]
        modules = {each.f_globals.get("__name__") for each, _ in traceback.walk_stack(frame)}
        if (place := (frame.f_code, frame.f_lasti)) != last or "subprocess" in modules:
            trial.beat()
        last = place


@dataclass(frozen=True)
class Compiled(Judged):
    """The compiler makes no call of ours for minutes, so a thread reports its progress."""

    def __call__(self, trial: Trial) -> None:
        stop = threading.Event()
        watcher = threading.Thread(target=_watch, args=(trial, threading.get_ident(), stop))
        watcher.start()
        try:
            super().__call__(trial)
        finally:
            stop.set()
            watcher.join()


@dataclass(frozen=True)
class OnGpu(Judged):
    def __call__(self, trial: Trial) -> None:
        if not trial.device.is_gpu:
            raise Skip("only a GPU captures graphs")
        super().__call__(trial)


def _alone(problem: Problem, _: object) -> list[Problem]:
    return [problem]


def cases(plan: Plan) -> Iterator[Case]:
    networks = models.sized_networks(plan)
    for name, network in networks.items():
        eager = models.gradients(f"{name} under torch.compile", network)
        problem = replace(
            eager,
            compute=partial(_under_inductor, eager.compute),
            reference=eager.compute,
            cpu_context=False,
            refusals=_NO_COMPILER,
        )
        for dtype in plan.params["dtypes"]:
            run = Compiled(partial(_alone, problem), dtype)
            yield Case(f"inductor/{name}/{dtype}", run, compiles=True)
    for name, network in networks.items():
        problem = replace(
            models.gradients(f"{name} in a graph", network),
            compute=partial(_replayed, network),
            reference=partial(_step, network),
            cpu_context=False,
            backward=False,
        )
        for dtype in plan.params["dtypes"]:
            yield Case(f"graph/{name}/{dtype}", OnGpu(partial(_alone, problem), dtype))
