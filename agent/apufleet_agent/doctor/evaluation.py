"""Applies the tables of rules to the facts."""

from typing import Any

from apufleet_agent.doctor import (
    driver_rules,
    llama_rules,
    memory_rules,
    power_rules,
    rocm_rules,
    runtime_rules,
)
from apufleet_agent.doctor.facts import Facts, Host, Stack
from apufleet_agent.doctor.rules import Evaluation, Rule
from apufleet_checks.catalogue import LLAMA_CPP, RUNNING_SERVERS, TORCH

GPU_RULES = (*driver_rules.RULES, *memory_rules.RULES, *power_rules.RULES)
HOST_RULES: tuple[Rule[Any], ...] = (*driver_rules.BUS_RULES, *GPU_RULES)
# These are applied to the host's copies of ROCm as well.
ROCM_RULES = tuple(rocm_rules.RULES)
RUNTIME_RULES = (*runtime_rules.COMMON_RULES, *runtime_rules.RULES, *llama_rules.RULES, *ROCM_RULES)


def rules_for(provides: str) -> tuple[Rule[Facts], ...]:
    """The runtime rules for a runtime that provides this."""
    if provides in RUNNING_SERVERS:
        # They need what only a worker inside the runtime can see.
        return ()
    own = llama_rules.RULES if provides == LLAMA_CPP else runtime_rules.RULES
    return (*runtime_rules.COMMON_RULES, *own, *ROCM_RULES)


def on_host(host: Host) -> Evaluation:
    evaluated = Evaluation()
    evaluated.consult(driver_rules.BUS_RULES, [("host", host)])
    subjects = [(gpu.pci, Facts(host, gpu)) for gpu in host.sample.gpus]
    evaluated.consult((*GPU_RULES, *ROCM_RULES), subjects)
    return evaluated


def on_runtime(host: Host, stack: Stack | None, provides: str = TORCH) -> Evaluation:
    """Apply the runtime rules. `stack` is None for a runtime in which no worker ran."""
    evaluated = Evaluation()
    if stack and (host.sample.gpus or not host.drivers):
        subjects = [(gpu.pci, Facts(host, gpu, stack)) for gpu in host.sample.gpus]
        evaluated.consult(rules_for(provides), subjects)
    elif host.sample.gpus or host.drivers:
        reason = "amdgpu drives no GPU" if stack else "the runtime cannot be used"
        evaluated.unknown = {rule.id: reason for rule in rules_for(provides)}
    return evaluated
