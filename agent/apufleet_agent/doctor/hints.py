"""Error strings that others have met before, and what they turned out to mean."""

import re
from typing import NamedTuple

from apufleet.v1.result_pb2 import CaseResult
from apufleet_agent.doctor.rules import ROCM, THE_ROCK
from apufleet_agent.doctor.runtime_rules import PREREQUISITES

_GITHUB = "https://github.com/"


class Hint(NamedTuple):
    # Any one of these strings is a match.
    strings: tuple[str, ...]
    advice: str
    source: str


# The first that matches is given, so causes come before the errors that follow from them.
HINTS = (
    Hint(
        ("Unable to open /dev/kfd", "ROCm build but sees no GPU"),
        "The worker may lack the render and video groups, or its container the devices. "
        "`apufleet-agent doctor` names what blocks it.",
        PREREQUISITES,
    ),
    Hint(
        ("Found no NVIDIA driver", "Torch not compiled with CUDA", "needs a ROCm build"),
        "This torch is not a ROCm build. Plain `pip install torch` brings one for CUDA.",
        _GITHUB + "ROCm/TheRock/blob/main/RELEASES.md",
    ),
    Hint(
        (
            "invalid device function",
            "no kernel image",
            "hipErrorInvalidImage",
            "device kernel image is invalid",
        ),
        "torch has no kernels for this GPU. Install its device extra, as in "
        "torch[device-gfx1151], and unset HSA_OVERRIDE_GFX_VERSION.",
        THE_ROCK + "7839",
    ),
    Hint(
        ("Memory critical error by agent", "Reason: Memory in use"),
        "Seen with ROCm 7.2 on some boards at a model's first upload. ROCm 7.13 cured one host.",
        ROCM + "6182",
    ),
    Hint(
        ("Memory access fault by GPU", "Page not present or supervisor privilege"),
        "On gfx1151, suspect MES firmware 0x83, or a ROCm older than 7.2 on a newer kernel.",
        ROCM + "5824",
    ),
    Hint(
        ("HW Exception by GPU", "GPU Hang"),
        "On gfx1151, both the kernel (6.18.4) and ROCm (7.2 or 7.11) need the wave save fix. "
        "MES firmware 0x83 hangs too.",
        THE_ROCK + "2991",
    ),
    Hint(
        ("GpuAgent::InitDma",),
        "The ROCm 7.14 nightlies of 2026-06-09 to 06-12 crash here. Install a later one.",
        THE_ROCK + "5763",
    ),
    Hint(
        ("row_bcast:15", "HIPRTC_ERROR_COMPILATION"),
        "MIOpen cannot compile a kernel for this GPU, usually BatchNorm's for training. "
        "torch.backends.cudnn.enabled = False avoids MIOpen.",
        _GITHUB + "ROCm/rocm-libraries/issues/2169",
    ),
    Hint(
        ("Invalid elapsed time detected", "MIOpen Error: stoul", "miopenStatusUnknownError"),
        "A fault in MIOpen. Try another ROCm; torch.backends.cudnn.enabled = False avoids it.",
        _GITHUB + "ROCm/MIOpen/issues/3964",
    ),
    Hint(
        ("Could not initialize Tensile host",),
        "Seen in hipBLASLt on wide, shallow products. Try TORCH_BLAS_PREFER_HIPBLASLT=0.",
        _GITHUB + "npatsakula/svod/issues/108",
    ),
    Hint(
        ("hipBLASLt on an unsupported architecture",),
        "This torch does not use hipBLASLt on this GPU. Unset TORCH_BLAS_PREFER_HIPBLASLT.",
        ROCM + "5643",
    ),
    Hint(
        ("is still experimental", "No available kernel"),
        "AOTriton before 0.12 needs TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL=1 on gfx1151.",
        _GITHUB + "unslothai/unsloth/pull/8821",
    ),
    Hint(
        ("hsaKmtMemoryVaMap",),
        "Uploads have hung here with expandable_segments:True. Turn it off.",
        _GITHUB + "pytorch/pytorch/issues/192259",
    ),
    Hint(
        ("InterruptSignal::WaitRelaxed",),
        "A completion interrupt may have been lost. Try HSA_ENABLE_INTERRUPT=0.",
        ROCM + "6530",
    ),
    Hint(
        ("SVM mapping failed", "BusyWaitSignal::WaitRelaxed"),
        "Large uploads from mapped files stall. Read the file into memory first.",
        ROCM + "6582",
    ),
    Hint(
        ("filtering device which didn't fully initialize", "GCVM_L2_PROTECTION_FAULT_STATUS"),
        "Seen with ROCm 7.2 on kernels older than AMD's minimum. Boot 6.18.4 or later.",
        _GITHUB + "ollama/ollama/issues/13589",
    ),
    Hint(
        ("HIP out of memory", "hipErrorOutOfMemory"),
        "Far below the configured size, suspect the TTM limit, or a large carve-out on a kernel "
        "up to 6.15.",
        ROCM + "5444",
    ),
)
# This crash prints nothing to go by, so it is known by where it happens.
FIRST_TENSOR = Hint(
    ("SIGSEGV",),
    "A crash at the GPU's first use usually means a ROCm older than 7.2 on a newer kernel, "
    "or a stale HSA_OVERRIDE_GFX_VERSION.",
    _GITHUB + "pytorch/pytorch/issues/173367",
)
_FIRST_USE = re.compile(r".*/open-device|probe/(device|kernel)")


def hint_for(case: CaseResult) -> Hint | None:
    # The case's own words first: stderr may still hold an earlier case's.
    for text in (case.message, case.details.get("traceback", ""), case.details.get("stderr", "")):
        for hint in HINTS:
            if any(string in text for string in hint.strings):
                return hint
    first_use = case.device.startswith("gpu") and _FIRST_USE.fullmatch(case.id)
    return (
        FIRST_TENSOR if first_use and case.details.get("signal") in FIRST_TENSOR.strings else None
    )
