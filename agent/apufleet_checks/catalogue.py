"""The checks, their parameters and the suites. Importing this does not import torch.

A check is one entry here and one module with a `cases(plan)` function.
"""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Parameter:
    name: str
    type: Literal["integer", "choice", "size", "duration"]
    summary: str
    # Defaults are text, as a user would type them.
    gpu_default: str = ""
    cpu_default: str = ""
    many: bool = False
    minimum: float | None = None
    maximum: float | None = None
    choices: tuple[str, ...] = ()


@dataclass(frozen=True)
class Check:
    name: str
    kind: Literal["correctness", "benchmark"]
    module: str
    summary: str
    parameters: tuple[Parameter, ...] = ()


@dataclass(frozen=True)
class Suite:
    name: str
    summary: str
    checks: tuple[str, ...]
    brief: bool = False


DTYPES = Parameter(
    "dtypes",
    "choice",
    "The floating-point types to use.",
    gpu_default="fp32,fp16,bf16",
    cpu_default="fp32,fp16,bf16",
    many=True,
    choices=("fp32", "fp16", "bf16"),
)
STEPS = Parameter("steps", "integer", "Timed samples of each case.", "10", "5", False, 1, 1000)
WARMUP = Parameter("warmup", "integer", "Untimed calls before them.", "3", "1", False, 0, 1000)
THREADS = Parameter("threads", "integer", "CPU threads for torch.", minimum=1, maximum=1024)

CHECKS = (
    Check(
        "probe",
        "correctness",
        "apufleet_checks.probe",
        "Reports the stack and the devices, and reads one tiny kernel back from each.",
    ),
    Check(
        "transfer",
        "correctness",
        "apufleet_checks.transfer",
        "Creates tensors on the device and copies data there and back, bit for bit.",
        (
            Parameter(
                "buffers",
                "size",
                "The sizes of the byte buffers to copy.",
                gpu_default="1MiB,10MiB,100MiB",
                cpu_default="1MiB,10MiB,100MiB",
                many=True,
                minimum=1,
                maximum=64 << 30,
            ),
        ),
    ),
    Check(
        "numerics",
        "correctness",
        "apufleet_checks.numerics",
        "Compares the operations of inference and training, and their gradients, with float64.",
        (DTYPES,),
    ),
    Check(
        "attention",
        "correctness",
        "apufleet_checks.attention",
        "Compares each attention back end, and its gradients, with a plain float64 attention.",
        (
            Parameter(
                "backends",
                "choice",
                "The back ends to force, one at a time and as a list in this order.",
                gpu_default="flash,efficient,math,cudnn",
                cpu_default="flash,efficient,math,cudnn",
                many=True,
                choices=("flash", "efficient", "math", "cudnn"),
            ),
            DTYPES,
        ),
    ),
    Check(
        "memory",
        "correctness",
        "apufleet_checks.memory",
        "Keeps patterns intact through allocation churn and large, pinned and mapped copies.",
        (
            Parameter(
                "span",
                "size",
                "The most memory to fill with patterns and to churn, if the budget allows.",
                gpu_default="4GiB",
                cpu_default="64MiB",
                minimum=4 << 20,
                maximum=256 << 30,
            ),
            Parameter(
                "cycles", "integer", "Rounds of allocation churn.", "300", "100", False, 1, 10**6
            ),
            Parameter(
                "copies",
                "size",
                "The sizes of the large copies, if the budget allows.",
                gpu_default="512MiB,2GiB",
                cpu_default="128MiB",
                many=True,
                minimum=1,
                maximum=64 << 30,
            ),
        ),
    ),
    Check(
        "soak",
        "correctness",
        "apufleet_checks.soak",
        "Repeats the same work for a given time, to find a fault that strikes once in many calls.",
        (
            Parameter(
                "duration",
                "duration",
                "The time on each device, shared by the selected cases.",
                gpu_default="5m",
                cpu_default="5s",
                minimum=0.1,
                maximum=24 * 3600,
            ),
            DTYPES,
        ),
    ),
    Check(
        "matmul",
        "benchmark",
        "apufleet_checks.matmul",
        "Measures the throughput of square matrix products, and verifies their output.",
        (
            Parameter(
                "sizes",
                "integer",
                "The sides of the matrices.",
                gpu_default="1024,2048,4096,8192",
                cpu_default="128,256,512",
                many=True,
                minimum=1,
                maximum=65536,
            ),
            DTYPES,
            STEPS,
            WARMUP,
            THREADS,
        ),
    ),
)


def _names(kind: str = "") -> tuple[str, ...]:
    return tuple(check.name for check in CHECKS if kind in ("", check.kind))


SUITES = (
    Suite("quick", "The probe and a few cases of each family.", _names(), brief=True),
    Suite(
        "correctness",
        "Whether the answers are right.",
        ("probe", "transfer", "numerics", "attention"),
    ),
    Suite("benchmark", "How fast the device is.", _names("benchmark")),
    Suite("deep", "Everything.", _names()),
)
