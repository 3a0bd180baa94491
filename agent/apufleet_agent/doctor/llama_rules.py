"""Rules about a build of llama.cpp: its back ends, its driver and its variables."""

from apufleet.policy import slow_settings
from apufleet.v1.result_pb2 import VERDICT_FAIL, VERDICT_WARN
from apufleet_agent.doctor.facts import Facts, Unknown
from apufleet_agent.doctor.rules import Table, WeakEvidence

RULES: Table[Facts] = Table()

_BUILDING = "https://github.com/ggml-org/llama.cpp/blob/master/docs/build.md"
_UNIFIED = "GGML_CUDA_ENABLE_UNIFIED_MEMORY"
_FOR_AMD = {"vulkan", "hip"}


def _gpus_seen(facts: Facts) -> list[str]:
    """The names of the GPUs that llama.cpp has opened."""
    opened = (case for case in facts.stack.passed("probe/device") if case.device != "cpu")
    return [case.details.get("name", "") for case in opened]


def _unless_wrapped(facts: Facts, evidence: str) -> str:
    if facts.stack.version("llama.cpp.wrapper"):
        return WeakEvidence(f"{evidence}, unless its wrapper script sees to that")
    return evidence


@RULES.rule(
    "no-gpu-backend",
    VERDICT_FAIL,
    when="llama.cpp has neither a Vulkan nor a HIP back end. A warning if it sees another GPU",
    fix="Install a Vulkan or ROCm build of llama.cpp, or build it with -DGGML_VULKAN=ON or "
    "-DGGML_HIP=ON.",
    source=_BUILDING,
)
def _no_gpu_backend(facts: Facts) -> str | None:
    if _gpus_seen(facts) and not facts.stack.back_ends - {"cpu"}:
        # The files have not told all.
        return None
    if facts.stack.known_back_ends & _FOR_AMD or facts.stack.version("llama.cpp.unloadable"):
        return None
    built = ", ".join(sorted(facts.stack.known_back_ends))
    evidence = f"llama.cpp has no back end for an AMD GPU, only {built}"
    return WeakEvidence(evidence) if _gpus_seen(facts) else evidence


@RULES.rule(
    "no-gpu-driver",
    VERDICT_FAIL,
    when="llama.cpp sees no GPU, and its Vulkan finds neither RADV nor AMDVLK, or its back end "
    "lacks a library. A warning behind a wrapper script",
    fix="Where llama.cpp runs, install Mesa's RADV (mesa-vulkan-drivers or vulkan-radeon) for a "
    "Vulkan build, or the ROCm that a HIP build was made for. Check VK_DRIVER_FILES, "
    "VK_ICD_FILENAMES and LD_LIBRARY_PATH.",
    source=_BUILDING,
)
def _no_gpu_driver(facts: Facts) -> str | None:
    if _gpus_seen(facts) or "hip" in facts.stack.known_back_ends:
        return None
    driver = facts.stack.version("vulkan.driver")
    if driver in ("radv", "amdvlk"):
        return None
    if driver == "unknown":
        raise Unknown("the Vulkan driver cannot be told without grep")
    seen = []
    if unloadable := facts.stack.version("llama.cpp.unloadable"):
        seen.append(f"a back end cannot be loaded: {unloadable}")
    if driver:
        others = "" if driver == "none" else f", only {driver}"
        seen.append(f"Vulkan finds no driver for an AMD GPU{others}")
    return _unless_wrapped(facts, "; ".join(seen)) if seen else None


@RULES.rule(
    "amdvlk-in-use",
    VERDICT_WARN,
    when="llama.cpp's Vulkan driver is AMDVLK, on gfx1151",
    fix=slow_settings.AMDVLK_FIX,
    source="https://github.com/GPUOpen-Drivers/AMDVLK/issues/420",
)
def _amdvlk_in_use(facts: Facts) -> str | None:
    # RADV puts its name into the GPU's.
    radv = any("RADV" in name for name in _gpus_seen(facts))
    if facts.halo and facts.stack.version("vulkan.driver") == "amdvlk" and not radv:
        return slow_settings.of_amdvlk(facts.stack.version("amdvlk"))
    return None


@RULES.rule(
    "unified-memory",
    VERDICT_WARN,
    when=f"llama.cpp gets `{_UNIFIED}`, with any value, on gfx1151",
    fix="Unset the variable. Setting it to 0 still turns it on.",
    source="https://github.com/ggml-org/llama.cpp/issues/26148",
)
def _unified_memory(facts: Facts) -> str | None:
    if facts.halo and _UNIFIED in facts.stack.variables:
        return f"llama.cpp gets {_UNIFIED}, with which a HIP build corrupts some models' output"
    return None
