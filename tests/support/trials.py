"""Runs a check's cases in this process, where a fault can be planted around them."""

import importlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from apufleet.parameters import values_for
from apufleet_agent.config import catalogue
from apufleet_agent.config.installation import BARE
from apufleet_checks.cases import Plan, Trial
from apufleet_checks.devices import CPU
from apufleet_checks.torch_target import Torch


def plan_for(check, params=None, seed=1, device="cpu", **more):
    described = next(found for found in catalogue.describe().checks if found.name == check)
    values = values_for(described, params or {}, device)
    return Plan(values, device != "cpu", seed, target=Torch({}), **more)


def cases_of(check, plan):
    module = importlib.import_module(BARE.check(check).module)
    return {f"{check}/{case.name}": case for case in module.cases(plan)}


def run_case(case_id, params=None, **plan_options):
    """Return the trial, or raise what the case raises."""
    check = case_id.partition("/")[0]
    plan = plan_for(check, params, **plan_options)
    trial = Trial(plan, case_id, CPU, lambda: None)
    cases_of(check, plan)[case_id].run(trial)
    return trial


def measured(trial):
    return {measurement["name"]: measurement["value"] for measurement in trial.measurements}


class Damage(TorchDispatchMode):
    """Applies `harm(output, *inputs)` to each result of one op that is not in float64."""

    def __init__(self, op, harm):
        super().__init__()
        self.op, self.harm = op, harm

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        output = func(*args, **(kwargs or {}))
        if func.overloadpacket is self.op and output.dtype != torch.float64:
            self.harm(output, *args)
        return output
