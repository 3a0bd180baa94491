"""The switches that may cure a failure, one row each. Importing this does not import torch."""

# One switch to a line reads best.
# ruff: noqa: E501

from collections.abc import Mapping
from dataclasses import dataclass, field

from apufleet_checks.catalogue import LLAMA_CPP, TORCH
from apufleet_checks.patterns import matches


@dataclass(frozen=True)
class Switch:
    name: str
    summary: str
    # The cases that it bears on, as for --case. Empty for all.
    cases: tuple[str, ...] = ()
    needs: tuple[str, ...] = (TORCH,)
    # It has one of these: variables, where an empty value removes one; a line of Python; or flags
    # of llama-server.
    env: Mapping[str, str] = field(default_factory=dict)
    python: str = ""
    flags: tuple[str, ...] = ()

    @property
    def line(self) -> str:
        """Exactly what its user has to set."""
        if self.flags:
            return " ".join(["llama-server", *self.flags])
        if self.env and not any(self.env.values()):
            return " ".join(["unset", *self.env])
        return self.python or " ".join(["export", *map("=".join, self.env.items())])


# Whole models, and the cases that repeat work, use a little of everything.
_MIXED = (
    "numerics/models",
    "numerics/burst",
    "numerics/huge",
    "soak",
    "stress",
    "compile",
    "train",
)
_PRODUCTS = (
    *_MIXED,
    *("matmul", "probe", "attention", "attention-speed"),
    *("convolutions", "recurrent", "quantized"),
)
_MIOPEN = (*_MIXED, "convolutions", "norms/batch-*", "recurrent")
_ATTENTION = (*_MIXED, "attention")
_BOTH, _LLAMA = (TORCH, LLAMA_CPP), (LLAMA_CPP,)
_SDP = "torch.backends.cuda.enable_{}_sdp(False)"


def _unset(*names: str) -> dict[str, str]:
    return dict.fromkeys(names, "")


# fmt: off
SWITCHES = (
    Switch("hipblaslt", "Products in hipBLASLt.", _PRODUCTS, env={"TORCH_BLAS_PREFER_HIPBLASLT": "1"}),
    Switch("rocblas", "Products in rocBLAS.", _PRODUCTS, env={"TORCH_BLAS_PREFER_HIPBLASLT": "0", "DISABLE_ADDMM_HIP_LT": "1"}),
    Switch("rocblas-own", "rocBLAS keeps to its own kernels.", (*_PRODUCTS, "llm", "llm-speed"), _BOTH, {"ROCBLAS_USE_HIPBLASLT": "0"}),
    Switch("rocblas-to-hipblaslt", "rocBLAS hands products to hipBLASLt.", (*_PRODUCTS, "llm", "llm-speed"), _BOTH, {"ROCBLAS_USE_HIPBLASLT": "1"}),
    Switch("no-miopen", "Torch's own kernels in place of MIOpen's.", _MIOPEN, python="torch.backends.cudnn.enabled = False"),
    Switch("miopen-no-search", "MIOpen chooses a kernel without trying them.", _MIOPEN, env={"MIOPEN_FIND_MODE": "2"}),
    Switch("no-flash", "Any attention back end but flash.", _ATTENTION, python=_SDP.format("flash")),
    Switch("no-efficient", "Any attention back end but the efficient one.", _ATTENTION, python=_SDP.format("mem_efficient")),
    Switch("math-attention", "The math back end alone.", _ATTENTION, python="; ".join(map(_SDP.format, ("flash", "mem_efficient", "cudnn")))),
    Switch("no-flash-attention", "Attention without the fused kernel.", ("llm",), _LLAMA, flags=("-fa", "off")),
    Switch("flash-attention", "Attention with the fused kernel.", ("llm",), _LLAMA, flags=("-fa", "on")),
    Switch("small-micro-batch", "Prompts in small pieces.", ("llm",), _LLAMA, flags=("-ub", "8")),
    Switch("large-micro-batch", "Prompts in one piece.", ("llm",), _LLAMA, flags=("-ub", "2048")),
    Switch("no-cooperative-matrices", "Vulkan without the matrix units.", (), _LLAMA, {"GGML_VK_DISABLE_COOPMAT": "1"}),
    Switch("no-unified-memory", "Ordinary allocations in llama.cpp's ROCm back end.", (), _LLAMA, _unset("GGML_CUDA_ENABLE_UNIFIED_MEMORY")),
    Switch("no-sdma", "Copies by kernels, and not by the DMA engine.", (), _BOTH, {"HSA_ENABLE_SDMA": "0"}),
    Switch("default-allocator", "The defaults of torch's allocator.", env=_unset("PYTORCH_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")),
    Switch("no-override", "Kernels for the chip that is really there.", (), _BOTH, _unset("HSA_OVERRIDE_GFX_VERSION")),
)
# fmt: on
BY_NAME = {switch.name: switch for switch in SWITCHES}


def bearing_on(
    case_id: str, provides: str, variables: Mapping[str, str], any_family: bool = False
) -> list[Switch]:
    """List the switches to try, without those that a worker with these variables has set."""
    return [
        each
        for each in SWITCHES
        if provides in each.needs and (any_family or matches(case_id, each.cases))
        if not each.env or any(variables.get(name, "") != to for name, to in each.env.items())
    ]
