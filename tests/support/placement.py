"""Runs a problem's device side on a fake device, where a tensor left on the CPU raises."""

import contextlib
import random

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv

from apufleet_checks.cases import Trial
from apufleet_checks.devices import DTYPES, Device
from apufleet_checks.judging.runs import Run

META = Device("gpu:0", torch.device("meta"))


def fake_mode():
    return FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())


def check_placement(plan, problems, dtype):
    """`problems` is a function of a random.Random, as in Judged."""
    trial = Trial(plan, "placement", META, lambda: None)
    for problem in problems(random.Random(0)):
        run = Run(trial, problem, DTYPES[dtype])
        # A fake tensor has no value for Python to branch on.
        with fake_mode(), contextlib.suppress(GuardOnDataDependentSymNode):
            assert {result.device for result in run.on(META).values()} == {META.place}, str(problem)
