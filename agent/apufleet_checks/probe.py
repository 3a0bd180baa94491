"""The `probe` check: what the stack is, and whether each device runs a kernel at all.

The versions are reported before any GPU is opened, since a broken stack crashes right there.
"""

import importlib
import os
import platform
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from apufleet_checks import devices, host_load, inventory
from apufleet_checks.cases import Case, Failure, Plan, Trial

_DTYPES = (
    "float64",
    "float32",
    "float16",
    "bfloat16",
    "float8_e4m3fn",
    "float8_e5m2",
    "int64",
    "int32",
    "int8",
    "uint8",
)
_OPTIONAL_DTYPES = ("float8_e4m3fn", "float8_e5m2")
_LIBRARIES = re.compile(
    r"/lib(rocblas|hipblaslt|hipblas|cublas|cublasLt|openblas|MIOpen|cudnn|amdhip64|hsa-runtime64"
    r"|aotriton_v2)[^/\s]*\.so[.\d]*$"
)


def cases(plan: Plan) -> Iterator[Case]:
    for name, run in (("versions", _versions), ("settings", _settings), ("host", host_load.judge)):
        yield Case(name, run, brief=True, on_device=False)
    for name, run in (("device", _device), ("kernel", _kernel), ("dtypes", _dtypes)):
        yield Case(name, run, brief=True)


def _versions(trial: Trial) -> None:
    readers: dict[str, Callable[[], object]] = {
        "python": platform.python_version,
        "torch": lambda: torch.__version__,
        "hip": lambda: torch.version.hip,
        "cuda": lambda: torch.version.cuda,
        "miopen" if torch.version.hip else "cudnn": _convolution_library,
        "blas": _cpu_blas,
        "aotriton": lambda: inventory.aotriton_version(Path(torch.__file__).parent),
        "pyaotriton": _pyaotriton,
        "architectures": lambda: " ".join(devices.compiled_architectures()),
    }
    for name, read in readers.items():
        try:
            trial.details[name] = str(read() or "none")
        except Exception as error:
            trial.details[name] = "unreadable"
            trial.warnings.append(f"cannot read the {name} version: {error}")
    trial.message = ", ".join(
        f"{name} {value}" for name, value in trial.details.items() if value != "none"
    )
    trial.details["interpreter"] = sys.executable
    trial.details |= _loaded_libraries()


def _convolution_library() -> str:
    """MIOpen's or cuDNN's version, which torch packs into one number."""
    # torch.backends.cudnn.version() would start the GPU runtime.
    library = getattr(torch._C, "_cudnn", None)
    number = library.getVersionInt() if library and torch.backends.cudnn.is_available() else None
    if not number:
        return ""
    if torch.version.hip:
        return f"{number // 1_000_000}.{number // 1000 % 1000}.{number % 1000}"
    major = 10_000 if number >= 90_000 else 1000
    return f"{number // major}.{number % major // 100}.{number % 100}"


def _cpu_blas() -> str:
    build = torch.__config__.show()
    name = re.search(r"BLAS_INFO=(\w+)", build)
    version = re.search(r"Math Kernel Library Version (\S+)", build)
    return " ".join(match[1] for match in (name, version) if match)


def _pyaotriton() -> str:
    try:
        module = importlib.import_module("pyaotriton")
    except ImportError:
        return ""
    return str(getattr(module, "__version__", "present"))


def _loaded_libraries() -> dict[str, str]:
    """The files really in use: a wheel's own copies, or the system's. Names carry the versions."""
    try:
        mappings = Path("/proc/self/maps").read_text(errors="replace").splitlines()
    except OSError:
        return {}
    return {
        f"library.{match[1]}": line.split(maxsplit=5)[-1]
        for line in mappings
        if (match := _LIBRARIES.search(line))
    }


def _settings(trial: Trial) -> None:
    variables = trial.plan.variables
    trial.details |= variables
    trial.details["threads"] = str(torch.get_num_threads())
    trial.details["interop_threads"] = str(torch.get_num_interop_threads())
    trial.details["cpus"] = str(len(os.sched_getaffinity(0)))
    listed = " ".join(f"{name}={value}" for name, value in variables.items())
    trial.message = (
        f"{trial.details['threads']} threads on {trial.details['cpus']} CPUs; "
        f"{listed or 'no GPU, allocator or thread variable is set'}"
    )


def _device(trial: Trial) -> None:
    properties = trial.device.properties()
    trial.details |= properties
    summary = [properties["name"], properties.get("capability", "")]
    if torch.version.hip:
        summary.append(properties.get("gcnArchName", "").partition(":")[0])
    trial.message = ", ".join(filter(None, summary))
    if "total_memory" in properties:
        trial.measure("memory", int(properties["total_memory"]), "B")


def _kernel(trial: Trial) -> None:
    # Listing a device proves nothing: many broken stacks die at their first tensor.
    values = torch.randint(1000, (8,), generator=trial.generator).tolist()
    got = (trial.device.put(torch.tensor(values, dtype=torch.float32)) * 3 + 1).tolist()
    if got != (expected := [3.0 * value + 1 for value in values]):
        raise Failure(f"3x + 1 gave {got}, and should be {expected}")
    trial.message = "3x + 1 read back right"


def _dtypes(trial: Trial) -> None:
    """Found by trying, since capability numbers mean nothing on ROCm."""
    values = torch.tensor([0.0, 1.0, 2.0, 96.0])
    working = []
    for name in _DTYPES:
        if not hasattr(torch, name):
            continue
        try:
            got = trial.device.put(values).to(getattr(torch, name)).float().tolist()
        except (RuntimeError, TypeError) as error:
            if name not in _OPTIONAL_DTYPES:
                raise
            trial.details[name] = f"unsupported: {str(error).splitlines()[0]}"
            continue
        if got != values.tolist():
            raise Failure(f"{values.tolist()} became {got} in {name}, which holds them exactly")
        working.append(name)
    trial.message = " ".join(working)
