"""The `probe` check for llama.cpp: what the build is, and which devices it sees."""

import re
from collections.abc import Iterator

from apufleet_checks import host_load
from apufleet_checks.cases import Case, Plan, Trial
from apufleet_checks.llm import llama_cpp


def cases(plan: Plan) -> Iterator[Case]:
    yield Case("settings", _settings, brief=True, on_device=False)
    yield Case("host", host_load.judge, brief=True, on_device=False)
    yield Case("device", _device, brief=True)


def _settings(trial: Trial) -> None:
    trial.details |= trial.plan.variables
    listed = " ".join(f"{name}={value}" for name, value in trial.plan.variables.items())
    trial.message = listed or "no variable of ggml, Vulkan or ROCm is set"


def _device(trial: Trial) -> None:
    """--version loads the GPU's driver, so it is asked here and not for the fingerprint."""
    build, device = llama_cpp.of(trial), llama_cpp.device_of(trial)
    said = "".join(build.output([build.path("llama-server"), "--version"], trial.beat))
    for name, pattern in (("version", r"version: (.+)"), ("built_with", r"built with (.+)")):
        if found := re.search(pattern, said):
            trial.details[name] = found[1]
    trial.details["name"] = device.description
    trial.message = device.description
    if device is not llama_cpp.CPU:
        trial.message = f"{device.flag}: {device.description}"
        trial.details["listed"] = " ".join(build.listed)
        trial.measure("memory", device.memory, "B")
    if "version" in trial.details:
        trial.message += f", llama.cpp {trial.details['version']}"
