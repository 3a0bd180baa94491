"""The environment variables that matter to a GPU stack, and those that a job may set."""

from collections.abc import Mapping
from typing import NamedTuple


class Settable(NamedTuple):
    name: str
    pattern: str
    example: str


def _switch(name: str, example: str) -> Settable:
    return Settable(name, "[01]", example)


_ALLOCATOR_SETTING = r"[a-z_]{1,40}:[A-Za-z0-9.]{1,20}"
_ALLOCATOR = rf"{_ALLOCATOR_SETTING}(,{_ALLOCATOR_SETTING})*"
_DEVICE_LIST = r"-1|[0-9]{1,2}(,[0-9]{1,2})*"

# Exact names, never prefixes: some HSA_* variables load libraries.
_FOR_TORCH = (
    Settable("HSA_OVERRIDE_GFX_VERSION", r"[0-9]{1,2}\.[0-9]{1,2}\.[0-9]{1,2}", "11.5.1"),
    _switch("HSA_ENABLE_SDMA", "0"),
    _switch("HSA_ENABLE_INTERRUPT", "0"),
    _switch("HSA_USE_SVM", "0"),
    Settable("GPU_MAX_HW_QUEUES", "[1-9][0-9]?", "1"),
    Settable("HIP_VISIBLE_DEVICES", _DEVICE_LIST, "0"),
    Settable("CUDA_VISIBLE_DEVICES", _DEVICE_LIST, "0"),
    *(
        Settable(f"PYTORCH_{kind}ALLOC_CONF", _ALLOCATOR, "expandable_segments:True")
        for kind in ("", "HIP_", "CUDA_")
    ),
    _switch("ROCBLAS_USE_HIPBLASLT", "1"),
    _switch("TORCH_BLAS_PREFER_HIPBLASLT", "1"),
    _switch("DISABLE_ADDMM_HIP_LT", "1"),
    _switch("TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL", "1"),
    _switch("TORCH_ROCM_FA_PREFER_CK", "1"),
    Settable("MIOPEN_FIND_MODE", "[1-7]|NORMAL|FAST|HYBRID|DYNAMIC_HYBRID", "2"),
    *(
        Settable(f"{library}_NUM_THREADS", "[1-9][0-9]{0,2}", "2")
        for library in ("OMP", "MKL", "OPENBLAS")
    ),
)
SETTABLE = (
    *_FOR_TORCH,
    Settable("AMD_VULKAN_ICD", "RADV|AMDVLK", "RADV"),
    Settable("GGML_VK_VISIBLE_DEVICES", _DEVICE_LIST, "0"),
    # ggml asks only whether these are set, so 0 would mean the same as 1.
    *(
        Settable(f"GGML_{name}", "1", "1")
        for name in (
            "VK_DISABLE_COOPMAT",
            "VK_DISABLE_F16",
            "VK_DISABLE_FUSION",
            "VK_DISABLE_INTEGER_DOT_PRODUCT",
            "CUDA_DISABLE_FUSION",
            "CUDA_DISABLE_GRAPHS",
            "CUDA_ENABLE_UNIFIED_MEMORY",
        )
    ),
)

_ROCM = ("HIP_", "HSA_", "ROCBLAS_", "HIPBLASLT_", "ROCR_")
_PREFIXES = (*_ROCM, "MIOPEN_", "AOTRITON_", "TORCH_ROCM_", "PYTORCH_TUNABLEOP_")
LLAMA_PREFIXES = (
    *_ROCM,
    *("GGML_", "VK_", "RADV_", "ACO_", "MESA_VK_", "GALLIVM_", "AMD_VULKAN_ICD", "AMD_SERIALIZE_"),
    *("DISABLE_LAYER_AMD_SWITCHABLE_GRAPHICS", "CUDA_VISIBLE_DEVICES", "GPU_MAX_HW_QUEUES"),
    "ROCM_PATH",
)
_NAMES = {variable.name for variable in _FOR_TORCH} | {
    "ROCM_PATH",
    "ROCM_HOME",
    "AMD_SERIALIZE_KERNEL",
    "AMD_SERIALIZE_COPY",
    "CUDA_LAUNCH_BLOCKING",
    "NVIDIA_TF32_OVERRIDE",
    "OPENBLAS_CORETYPE",
    "PYTORCH_NO_CUDA_MEMORY_CACHING",
    "PYTORCH_NO_HIP_MEMORY_CACHING",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
}


def that_matter(environment: Mapping[str, str]) -> dict[str, str]:
    """Only these are ever reported, since the rest of an environment may hold secrets."""
    return {
        name: value
        for name, value in sorted(environment.items())
        if name in _NAMES or name.startswith(_PREFIXES)
    }


def that_matter_to_llama(environment: Mapping[str, str]) -> dict[str, str]:
    """As `that_matter`, for llama.cpp and what is built on it."""
    chosen = (item for item in environment.items() if item[0].startswith(LLAMA_PREFIXES))
    return dict(sorted(chosen))


def to_echo(environment: Mapping[str, str]) -> dict[str, str]:
    """All that matter to any stack, and so all that a job may have set."""
    return that_matter(environment) | that_matter_to_llama(environment)
