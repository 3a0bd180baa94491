"""The checks, their parameters and the suites. Importing this does not import torch.

A check is one entry here and one module with a `cases(plan)` function.
"""

from dataclasses import dataclass, replace
from typing import Literal

# What a runtime can provide.
TORCH, LLAMA_CPP, OLLAMA, SERVER = "torch", "llama.cpp", "ollama", "server"
RUNNING_SERVERS = (OLLAMA, SERVER)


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
    # By a case's name, its CaseRole. Stored results get theirs from apufleet.case_fields.
    roles: tuple[tuple[str, Literal["first_use", "backend_list"]], ...] = ()
    # Whether it is given the host's sensors at rest, and the doctor's rules join its cases.
    examines_host: bool = False
    # Whether the agent adds a case on the GTT that the check's worker leaves behind.
    watches_gtt: bool = False
    # It runs where one of these is provided.
    needs: tuple[str, ...] = (TORCH,)
    # By what is provided, a module that takes the place of `module` there.
    modules: tuple[tuple[str, str], ...] = ()
    # The checks whose cases it runs.
    borrows: tuple[str, ...] = ()

    def module_for(self, provides: str) -> str:
        return dict(self.modules).get(provides, self.module)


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
TIMING = (STEPS, WARMUP, THREADS)
BACKENDS = ("flash", "efficient", "math", "cudnn")


def _number(name: str, summary: str, gpu: str, cpu: str, low: int, high: int) -> Parameter:
    return Parameter(name, "integer", summary, gpu, cpu, minimum=low, maximum=high)


def _sweep(name: str, summary: str, gpu: str, cpu: str, low: int, high: int) -> Parameter:
    return replace(_number(name, summary, gpu, cpu, low, high), many=True)


def _choices(name: str, summary: str, gpu: str, cpu: str, choices: tuple[str, ...]) -> Parameter:
    return Parameter(name, "choice", summary, gpu, cpu, many=True, choices=choices)


def _on_servers(ollama: str, resident: str) -> tuple[tuple[str, str], ...]:
    package = "apufleet_checks.llm.servers"
    return (OLLAMA, f"{package}.{ollama}"), (SERVER, f"{package}.{resident}")


CHECKS = (
    Check(
        "probe",
        "correctness",
        "apufleet_checks.probe",
        "Reports the stack and the devices, and in torch reads one tiny kernel back from each.",
        roles=(("device", "first_use"), ("kernel", "first_use")),
        examines_host=True,
        needs=(TORCH, LLAMA_CPP, OLLAMA, SERVER),
        modules=((LLAMA_CPP, "apufleet_checks.llm.probe"), *_on_servers("probe", "probe")),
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
        (
            DTYPES,
            Parameter(
                "huge",
                "size",
                "The largest tensor in the family huge, if the budget allows. Its cases need a "
                "little over 2 GiB, and up to 8 GiB to pass 2^31 elements.",
                gpu_default="9GiB",
                cpu_default="1GiB",
                minimum=1,
                maximum=256 << 30,
            ),
        ),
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
                choices=BACKENDS,
            ),
            DTYPES,
        ),
        roles=(("support", "backend_list"),),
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
        watches_gtt=True,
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
        "compile",
        "correctness",
        "apufleet_checks.compiled",
        "Compares small models under torch.compile, and replayed from a GPU graph, with float64.",
        (replace(DTYPES, cpu_default="fp32"),),
    ),
    Check(
        "llm",
        "correctness",
        "apufleet_checks.llm.check",
        "Compares the log-probabilities of small language models with float64.",
        (
            _number(
                "rounds", "Rounds of parallel requests, in search of a race.", "8", "2", 1, 1000
            ),
        ),
        needs=(LLAMA_CPP, OLLAMA, SERVER),
        modules=_on_servers("ollama_check", "resident_check"),
    ),
    Check(
        "matmul",
        "benchmark",
        "apufleet_checks.benchmarks.matmul",
        "Measures the throughput of matrix products, and verifies their output.",
        (
            _sweep(
                "sizes",
                "The sides of the matrices.",
                "1024,2048,4096,8192",
                "128,256,512",
                1,
                65536,
            ),
            DTYPES,
            _choices(
                "layouts",
                "Which operands are transposed, or one token through a layer. "
                "auto is nn, and all of them at size 4096 (256 on the CPU).",
                "auto",
                "auto",
                ("auto", "nn", "nt", "tn", "tt", "decode"),
            ),
            _choices(
                "libraries",
                "The BLAS libraries. auto is torch's default, and on ROCm each at size 4096.",
                "auto",
                "auto",
                ("auto", "default", "rocblas", "hipblaslt"),
            ),
            *TIMING,
        ),
    ),
    Check(
        "bandwidth",
        "benchmark",
        "apufleet_checks.benchmarks.bandwidth",
        "Measures memory bandwidth, copies to and from the device, and the launch of a kernel.",
        (
            Parameter(
                "buffer",
                "size",
                "The size of each buffer: at least 8 times the 32 MiB L3.",
                gpu_default="512MiB",
                cpu_default="256MiB",
                minimum=256 << 20,
                maximum=64 << 30,
            ),
            *TIMING,
        ),
    ),
    Check(
        "attention-speed",
        "benchmark",
        "apufleet_checks.benchmarks.attention_speed",
        "Measures each attention back end's speed and memory, forward and backward.",
        (
            _choices(
                "backends",
                "The back ends to force, one at a time.",
                "flash,efficient,math",
                "flash,math",
                BACKENDS,
            ),
            _sweep(
                "lengths",
                "The tokens in the sequence.",
                "1024,2048,4096,8192",
                "128,512",
                16,
                1 << 20,
            ),
            replace(DTYPES, gpu_default="fp16,bf16", cpu_default="fp32"),
            _number("heads", "Attention heads.", "8", "8", 1, 256),
            _number("head_size", "The channels of each head.", "64", "64", 8, 512),
            *TIMING,
        ),
    ),
    Check(
        "train",
        "benchmark",
        "apufleet_checks.benchmarks.train",
        "Measures whole training steps of a residual CNN and of a small transformer.",
        (
            _choices(
                "models",
                "What to train.",
                "cnn,transformer",
                "cnn,transformer",
                ("cnn", "transformer"),
            ),
            replace(
                DTYPES,
                summary="fp32, or bf16 under autocast. fp16 is skipped.",
                gpu_default="fp32,bf16",
                cpu_default="fp32",
            ),
            _sweep(
                "batches", "Boards in a step of the CNN.", "256,1024,4096,8192", "8", 1, 1 << 20
            ),
            _choices(
                "norms",
                "The CNN's normalisation.",
                "group,batch,none",
                "group,batch,none",
                ("group", "batch", "none"),
            ),
            _number("channels", "The CNN's width.", "128", "128", 8, 1024),
            _number("blocks", "The CNN's residual blocks.", "6", "6", 1, 40),
            _sweep("sequences", "Sequences in a step of the transformer.", "8,32", "4", 1, 4096),
            _number("context", "The tokens in each sequence.", "512", "64", 8, 8192),
            _number("width", "The transformer's width.", "512", "128", 16, 4096),
            _number("layers", "The transformer's layers.", "4", "2", 1, 48),
            *TIMING,
        ),
    ),
    Check(
        "llm-speed",
        "benchmark",
        "apufleet_checks.llm.speed",
        "Measures a language model's tokens a second, in reading a prompt and in generating.",
        (
            _number("prompt", "The tokens in the prompt.", "512", "32", 1, 1 << 17),
            _number("generate", "The tokens to generate.", "128", "8", 2, 1 << 14),
            replace(STEPS, gpu_default="5"),
            _number("threads", "CPU threads for llama-bench.", "1", "1", 1, 1024),
        ),
        needs=(LLAMA_CPP, OLLAMA, SERVER),
        modules=_on_servers("ollama_speed", "resident_speed"),
    ),
    # Last, so that the benchmarks of the same job run cold.
    Check(
        "stress",
        "correctness",
        "apufleet_checks.stress",
        "Fills the memory, checks answers under sustained load, and runs the benchmarks hot.",
        (
            Parameter(
                "duration",
                "duration",
                "The time under load, on each device.",
                gpu_default="1h",
                cpu_default="12s",
                minimum=1,
                maximum=72 * 3600,
            ),
            Parameter(
                "span",
                "size",
                "The most memory to fill, if the budget allows.",
                gpu_default="1024GiB",
                cpu_default="256MiB",
                minimum=4 << 20,
                maximum=1 << 40,
            ),
        ),
        needs=(TORCH, LLAMA_CPP),
        borrows=(
            *("memory", "soak", "numerics", "attention", "llm"),
            *("matmul", "bandwidth", "attention-speed", "train", "llm-speed"),
        ),
    ),
)


def _names(kind: str = "") -> tuple[str, ...]:
    return tuple(check.name for check in CHECKS if kind in ("", check.kind) and not check.borrows)


SUITES = (
    Suite(
        "quick",
        "The probe and a few cases of most families.",
        tuple(name for name in _names() if name != "compile"),
        brief=True,
    ),
    Suite(
        "correctness",
        "Whether the answers are right.",
        ("probe", "transfer", "numerics", "attention", "llm"),
    ),
    Suite("benchmark", "How fast the device is.", _names("benchmark")),
    Suite("deep", "Everything but a burn-in.", _names()),
    Suite(
        "burn-in",
        "For a new or repaired machine: hours of load, with the benchmarks cold and hot.",
        ("probe", *_names("benchmark"), "stress"),
    ),
)
