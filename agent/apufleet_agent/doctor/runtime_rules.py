"""Rules about a runtime: its access to the GPU, its torch and its variables."""

import re
from functools import partial

from apufleet.quantities import format_size
from apufleet.v1.result_pb2 import VERDICT_FAIL, VERDICT_WARN
from apufleet_agent.doctor.chip_packages import compiled_for
from apufleet_agent.doctor.driver_rules import unless_dkms
from apufleet_agent.doctor.facts import Access, Facts, Unknown, numbers
from apufleet_agent.doctor.rules import (
    AMD_GUIDE,
    INSTALL_TORCH,
    ROCM,
    Rule,
    Table,
    WeakEvidence,
    unless_it_ran,
)
from apufleet_checks.upstream.known_faults import KNOWN_FAULTS, KnownFault, Versions

# For every runtime, and for torch.
COMMON_RULES: Table[Facts] = Table()
RULES: Table[Facts] = Table()

PREREQUISITES = (
    "https://rocm.docs.amd.com/projects/install-on-linux/en/docs-6.2.2/install/prerequisites.html"
)
_JOIN_GROUP = (
    "Add the agent's user to the group named (usually render and video) and restart the agent. "
    "Give a container --device /dev/kfd --device /dev/dri and those groups."
)
_EXPERIMENTAL = "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL"


def _access(facts: Facts) -> Access:
    if facts.stack.access is None:
        raise Unknown("the root directory has no device nodes")
    return facts.stack.access


def _is_rocm(facts: Facts) -> bool:
    return bool(facts.stack.version("hip"))


def _does_without_rocm(facts: Facts) -> bool:
    """A Vulkan build of llama.cpp needs no /dev/kfd, and ignores ROCm's variables."""
    return facts.stack.is_llama and "hip" not in facts.stack.known_back_ends


@COMMON_RULES.rule(
    "kfd-access",
    VERDICT_FAIL,
    when="torch, or a HIP build of llama.cpp, cannot read and write `/dev/kfd`",
    fix=_JOIN_GROUP,
    source=PREREQUISITES,
)
def _kfd_access(facts: Facts) -> str | None:
    obstacle = _access(facts).kfd
    if obstacle and _does_without_rocm(facts):
        return None
    return obstacle and unless_it_ran(facts, f"ROCm needs /dev/kfd: {obstacle}")


@COMMON_RULES.rule(
    "render-access",
    VERDICT_FAIL,
    when="The runtime cannot read and write the GPU's render node. A warning if it can another's",
    fix=_JOIN_GROUP,
    source=PREREQUISITES,
)
def _render_access(facts: Facts) -> str | None:
    nodes = _access(facts).render
    if (obstacle := nodes.get(facts.host.render_nodes.get(facts.gpu.pci, ""))) is None:
        raise Unknown("the GPU names no render node")
    user = "llama.cpp" if facts.stack.is_llama else "ROCm"
    evidence = obstacle and unless_it_ran(facts, f"{user} needs the render node: {obstacle}")
    return evidence if all(nodes.values()) else WeakEvidence(evidence)


@COMMON_RULES.rule(
    "device-cgroup",
    VERDICT_FAIL,
    when="KFD answers the worker with EPERM for a GPU's properties",
    fix="In a systemd unit, drop PrivateDevices and add DeviceAllow for char-drm and char-kfd. "
    "Give a container --device /dev/kfd --device /dev/dri.",
    source="https://github.com/torvalds/linux/blob/master/drivers/gpu/drm/amd/amdkfd/"
    "kfd_topology.c",
)
def _device_cgroup(facts: Facts) -> str | None:
    if not (denied := _access(facts).denied_nodes):
        return None
    evidence = f"a device cgroup hides a GPU: reading {', '.join(denied)} is not permitted"
    return WeakEvidence(evidence) if len(denied) < len(facts.host.sample.gpus) else evidence


@RULES.rule(
    "no-torch",
    VERDICT_WARN,
    when="A runtime with a table of its own in the config has no torch",
    fix="To run checks, name an interpreter that has a ROCm torch with --python.",
    source=AMD_GUIDE,
)
def _no_torch(facts: Facts) -> str | None:
    missing = facts.stack.needs_torch and not facts.stack.version("torch")
    return "there is no torch, so no check can run" if missing else None


@RULES.rule(
    "torch-not-rocm",
    VERDICT_FAIL,
    when="torch is a CUDA or CPU build. A warning if it does run on another maker's GPU",
    fix=f"{INSTALL_TORCH} . Plain `pip install torch` brings a CUDA build.",
    source="https://github.com/ROCm/TheRock/blob/main/RELEASES.md",
)
def _torch_not_rocm(facts: Facts) -> str | None:
    stack = facts.stack
    if _is_rocm(facts) or not stack.version("torch"):
        return None
    kind = "CUDA" if stack.version("cuda") else "CPU-only"
    evidence = f"torch {stack.version('torch')} is a {kind} build, which cannot use an AMD GPU"
    elsewhere = any(case.device != "cpu" for case in stack.passed("probe/kernel"))
    return WeakEvidence(evidence) if elsewhere else evidence


@COMMON_RULES.rule(
    "gfx-override",
    VERDICT_FAIL,
    when="`HSA_OVERRIDE_GFX_VERSION` is malformed, or names another chip than gfx1151. "
    "On other chips, a warning if torch has their own kernels",
    fix="Unset it, and install a build that was made for this GPU.",
    source="https://github.com/unslothai/unsloth/pull/8480",
)
def _gfx_override(facts: Facts) -> str | None:
    for name, value in facts.stack.variables.items():
        if not value or not re.fullmatch(r"HSA_OVERRIDE_GFX_VERSION(_\d+)?", name):
            continue
        if _does_without_rocm(facts):
            return None
        if not re.fullmatch(r"[0-9]{1,2}\.[0-9]{1,2}\.[0-9]{1,3}", value):
            return unless_it_ran(facts, f"{name}={value} is malformed, which stops ROCm starting")
        claimed = "gfx{}{:x}{:x}".format(*numbers(value))
        if claimed == facts.known_target:
            continue
        evidence = f"{name}={value} makes ROCm take this {facts.target} for a {claimed}"
        if facts.halo and len(facts.host.sample.gpus) == 1:
            return unless_it_ran(facts, evidence)
        if facts.halo or (_is_rocm(facts) and not facts.stack.is_llama and compiled_for(facts)):
            return WeakEvidence(evidence)
    return None


@RULES.rule(
    "norm-gradients",
    VERDICT_WARN,
    when="torch is a ROCm build of 2.12.0 or 2.12.1, on RDNA 3 or 4",
    fix="Train with a build that has AMD's backport of the fix, or with torch 2.13 or later; "
    "there, keep attention with head sizes above 256 on the math back end.",
    source="https://github.com/pytorch/pytorch/issues/183861",
)
def _norm_gradients(facts: Facts) -> str | None:
    torch = facts.stack.version("torch")
    affected = numbers(torch) in ((2, 12, 0), (2, 12, 1)) and re.match("gfx1[12]..", facts.target)
    if affected and _is_rocm(facts):
        return f"torch {torch} is reported to give wrong LayerNorm and RMSNorm weight gradients"
    return None


def _known_fault(fault: KnownFault, facts: Facts) -> str | None:
    torch, aotriton = facts.stack.version("torch"), facts.stack.version("aotriton")
    if _is_rocm(facts) and fault.affects(Versions(True, facts.target, torch, aotriton)):
        return f"by its version, torch {torch} {fault.effect}"
    return None


RULES += [
    Rule(
        fault.id,
        VERDICT_WARN,
        partial(_known_fault, fault),
        fix=f"{fault.workaround[0].upper()}{fault.workaround[1:]}.",
        source=fault.source,
        when=fault.stacks,
    )
    for fault in KNOWN_FAULTS
    if fault.predictable
]


@RULES.rule(
    "allocator-settings",
    VERDICT_WARN,
    when="A `PYTORCH_*ALLOC_CONF` has `expandable_segments:True` or `backend:malloc`",
    fix="Remove the setting.",
    source=ROCM + "6603",
)
def _allocator_settings(facts: Facts) -> str | None:
    seen = []
    for name, value in facts.stack.variables.items():
        settings = "".join(value.split()) if re.fullmatch("PYTORCH_.*ALLOC_CONF", name) else ""
        if "expandable_segments:True" in settings:
            harm = "zeroed live tensors" if "max_split_size_mb" in settings else "hung uploads"
            seen.append(f"{name}={value} has {harm} on ROCm")
        elif "backend:malloc" in settings:
            seen.append(f"{name}={value} is reported to crash")
    return "; ".join(seen)


@RULES.rule(
    "aotriton-experimental",
    VERDICT_WARN,
    when=f"`{_EXPERIMENTAL}` is not 1, with AOTriton before 0.12 on gfx1151, "
    "or any on gfx1150 and gfx1103",
    fix=f"Set {_EXPERIMENTAL}=1 for the runtime.",
    source="https://github.com/unslothai/unsloth/pull/8821",
)
def _aotriton_experimental(facts: Facts) -> str | None:
    if facts.target not in ("gfx1151", "gfx1150", "gfx1103") or not _is_rocm(facts):
        return None
    if facts.stack.variables.get(_EXPERIMENTAL) == "1":
        return None
    if not numbers(version := facts.stack.version("aotriton")):
        raise Unknown("the version of torch's AOTriton cannot be told")
    if facts.halo and numbers(version) >= (0, 12):
        return None
    return (
        f"AOTriton {version} counts {facts.target} as experimental, so attention falls back to "
        "the math back end, which is many times slower and larger"
    )


def _torch_memory(facts: Facts, name: str) -> int:
    if not (case := facts.opened) or not case.details.get(name, "").isdecimal():
        raise Unknown("torch did not open the GPU")
    return int(case.details[name])


@RULES.rule(
    "memory-capped",
    VERDICT_WARN,
    when="On an APU, torch sees under 90 % of the larger of the carve-out and GTT",
    fix="Boot kernel 6.16.9 or later, and set pages_limit on the TTM module in use.",
    source=ROCM + "5444",
)
def _memory_capped(facts: Facts) -> str | None:
    if not facts.gpu.integrated or not _is_rocm(facts):
        return None
    total, memory = _torch_memory(facts, "total_memory"), facts.memory
    if total >= 0.9 * max(memory.vram_total, min(memory.gtt_total, facts.ram)):
        return None
    return unless_dkms(
        facts,
        f"torch sees {format_size(total)}, with a carve-out of {format_size(memory.vram_total)}, "
        f"{format_size(memory.gtt_total)} of GTT and {format_size(facts.ram)} of RAM",
    )


@RULES.rule(
    "free-above-total",
    VERDICT_WARN,
    when="torch reports more free memory than it has in all",
    fix="Make the TTM limit match GTT. Until then, do not size models by mem_get_info.",
    source=ROCM + "6004",
)
def _free_above_total(facts: Facts) -> str | None:
    if not _is_rocm(facts):
        return None
    free, total = _torch_memory(facts, "free_memory"), _torch_memory(facts, "total_memory")
    if free <= total:
        return None
    return f"torch reports {format_size(free)} free of {format_size(total)}"
