"""The summary: which fused back ends a device has, and what to do if a GPU has none."""

import os
import re
from pathlib import Path

import torch

from apufleet_checks import inventory
from apufleet_checks.attention.backends import FUSED, Declined, Dispatch
from apufleet_checks.cases import Trial
from apufleet_checks.devices import Device

_FLAG = "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL"
# From this version on, AOTriton no longer counts gfx1151 as experimental.
_HALO_SUPPORTED = (0, 12)


def summarise(trial: Trial) -> None:
    """It ignores the job's choice of back ends and types, which says nothing about the device."""
    device = trial.device
    aotriton = inventory.aotriton_version(Path(torch.__file__).parent)
    trial.details["aotriton"] = aotriton or "none"
    refusals = {backend: _refusal(backend, device) for backend in FUSED}
    fused = ", ".join(backend for backend in FUSED if not refusals[backend])
    trial.details["fused"] = fused or "none"
    trial.message = f"fused back ends: {fused or 'none'}; AOTriton: {aotriton or 'none'}"
    if device.is_gpu and not fused:
        trial.details["reason"] = refusals["flash"]
        trial.warnings.append(
            "no fused attention back end works, so attention falls back to math, which is many "
            f"times slower and larger. {_fix(aotriton, device.architecture)}"
        )


def _refusal(backend: str, device: Device) -> str:
    q = device.put(torch.ones(1, 2, 64, 64, dtype=torch.float16))
    try:
        device.fetch(Dispatch((backend,))(q, q, q).neg())
    except Declined as declined:
        return str(declined)
    return ""


def _fix(aotriton: str, architecture: str) -> str:
    if not architecture:
        return "Install a build of torch that has fused attention for this GPU"
    install = f"Install a ROCm build of torch whose AOTriton has kernels for {architecture}"
    if not aotriton:
        return f"{install}; this one has no AOTriton"
    if os.environ.get(_FLAG) == "1":
        return f"{install}; AOTriton {aotriton} declines even with {_FLAG}=1"
    version = tuple(map(int, re.findall(r"\d+", aotriton)))
    if architecture == "gfx1151" and version >= _HALO_SUPPORTED:
        return f"{install}; AOTriton {aotriton} needs no flag for it, so they may be missing"
    return f"Set {_FLAG}=1 for the runtime, which AOTriton {aotriton} may need on {architecture}"
