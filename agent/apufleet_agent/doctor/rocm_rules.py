"""Rules about a copy of ROCm, be it a runtime's, an installed one or a GPU client's."""

from collections.abc import Callable

from apufleet.v1.result_pb2 import VERDICT_FAIL, VERDICT_WARN
from apufleet_agent.doctor.chip_packages import compiled_for, covers, lacking
from apufleet_agent.doctor.driver_rules import has_wave_save_fix, saves_waves
from apufleet_agent.doctor.facts import OVERRIDE, STRIX_HALO, Facts, Rocm, Unknown, numbers
from apufleet_agent.doctor.rules import (
    INSTALL_TORCH,
    ROCM,
    THE_ROCK,
    Table,
    Test,
    WeakEvidence,
    joined,
    unless_it_ran,
)

RULES: Table[Facts] = Table()

_INSTALL = f"{INSTALL_TORCH} . The extra in brackets brings the kernels."


def _each_copy(test: Callable[[Facts, Rocm], str | None]) -> Test[Facts]:
    """Apply a test to every copy. One that cannot be judged does not hide another's problem."""

    def apply(facts: Facts) -> str | None:
        seen, gaps = [], []
        for copy in facts.rocm_copies:
            try:
                seen.append(test(facts, copy))
            except Unknown as gap:
                gaps.append(gap)
        if gaps and not any(seen):
            raise gaps[0]
        return joined(filter(None, seen))

    return apply


@RULES.rule(
    "missing-kernels",
    VERDICT_FAIL,
    when="torch was not built for the GPU, or a kind of per-chip package (`rocm-sdk-libraries-*`, "
    "`rocm-sdk-device-*`, `amd-torch-device-*`) leaves it out. A warning for torchvision's and "
    "the attention kernels, and for a copy of the host's whose packages or rocBLAS lack it",
    fix=_INSTALL,
    source=THE_ROCK + "7839",
)
@_each_copy
def _missing_kernels(facts: Facts, copy: Rocm) -> str | None:
    if not facts.of_runtime:
        return _missing_on_host(facts, copy)
    evidence = None if facts.stack.is_llama else _missing_in_runtime(facts)
    return evidence and joined([evidence]).mended_by(_INSTALL.replace(STRIX_HALO, facts.target))


def _missing_in_runtime(facts: Facts) -> str | None:
    stack = facts.stack
    # A runtime that uses only other GPUs needs no kernels for this one.
    if not facts.opened and any(case.device != "cpu" for case in stack.passed("probe/kernel")):
        return None
    # Other chips are commonly run under an override, as a relative that the wheel does know.
    overridden = not facts.halo and OVERRIDE in stack.variables
    if overridden and facts.ran_a_kernel:
        return None
    offered = stack.components.get("torch.device_packages", "").split()
    evidence = joined(lacking(stack.packages, facts.known_target, offered))
    if evidence and not isinstance(evidence, WeakEvidence):
        return WeakEvidence(evidence) if overridden else unless_it_ran(facts, evidence)
    unnamed = evidence and not stack.version("architectures")
    if facts.ran_a_kernel or unnamed or compiled_for(facts):
        return evidence
    built = f"torch was built for {stack.version('architectures')}, and not {facts.target}"
    return WeakEvidence(built) if overridden else built


def _missing_on_host(facts: Facts, copy: Rocm) -> str | None:
    def gaps(target: str) -> str:
        if copy.chips and not any(covers(chip, target) for chip in copy.chips):
            return f"its rocBLAS has kernels for {', '.join(copy.chips)}, and not {target}"
        return joined(lacking(copy.packages, target))

    # It may be meant for another of the GPUs, or be run as a relative under an override.
    targets = [gpu.gfx_target for gpu in facts.host.sample.gpus]
    if not all(target and gaps(target) for target in targets):
        return None
    variables = [facts.host.client_variables.get(pid) for pid, _ in copy.clients]
    plain = any(each is not None and OVERRIDE not in each for each in variables)
    if not plain and not facts.halo:
        return None
    evidence = WeakEvidence(f"{copy.described}: {gaps(facts.target)}")
    return evidence.mended_by(
        f"Install that ROCm's packages for {facts.target}, or a build for it."
    )


@RULES.rule(
    "old-rocm",
    VERDICT_FAIL,
    when="ROCm is older than 7.2, or is 7.9 or 7.10, on gfx1151. A warning unless a runtime also "
    "crashes on a kernel that has the wave save fix",
    fix="Upgrade that copy to ROCm 7.2.x, or 7.11 and later, and restart what uses it. A wheel, a "
    "container or Ollama brings its own, which an upgrade of the system's does not change. "
    "Fedora's patched 6.4.4 is an exception, and works.",
    source="https://github.com/pytorch/pytorch/issues/173367",
    hangs=saves_waves,
)
@_each_copy
def _old_rocm(facts: Facts, copy: Rocm) -> str | None:
    if not facts.halo:
        return None
    # HIP's numbers part from ROCm's only after 7.2.
    if not (version := numbers(copy.version or copy.hip)[:2]):
        if facts.of_runtime:
            raise Unknown("the runtime's ROCm version cannot be told")
        raise Unknown(copy.described)
    if version >= (7, 2) and numbers(copy.version)[:2] not in ((7, 9), (7, 10)):
        return None
    if copy.distributions and version >= (6, 4):
        raise Unknown(f"{copy.described} is a distribution's build, which may have the fix")
    evidence = f"{copy.described} predates the wave save fix"
    if not has_wave_save_fix(facts):
        return WeakEvidence(f"{evidence}, which ROCm needs as well as the kernel")
    evidence += f" that {facts.host.driver} has"
    if (crash := facts.stack.crash) and crash.device != "cpu":
        return f"{evidence}, and died of {crash.details['signal']} in {crash.id}"
    return WeakEvidence(f"{evidence}; such pairs crash or hang")


@RULES.rule(
    "crashing-nightly",
    VERDICT_WARN,
    when="ROCm is a 7.14 nightly from 2026-06-09 to 06-12, on gfx1150 or gfx1151",
    fix="Install a later ROCm.",
    source=THE_ROCK + "5763",
)
@_each_copy
def _crashing_nightly(facts: Facts, copy: Rocm) -> str | None:
    affected = "7.14.0a20260609" <= copy.version <= "7.14.0a20260612"
    if affected and facts.target in ("gfx1150", "gfx1151"):
        return f"{copy.described} is reported to crash as it starts"
    return None


@RULES.rule(
    "amd-smi-blind",
    VERDICT_WARN,
    when="The system's ROCm is 7.2.0, on gfx1151",
    fix="Do not take N/A for idle. `apufleet-agent status` reads the same sensors from sysfs.",
    source=ROCM + "6035",
)
def _amd_smi_blind(facts: Facts) -> str | None:
    on_host = any(numbers(c.version) == (7, 2, 0) for c in facts.host.rocm if not c.clients)
    # A runtime speaks only of a system that is its own, as a container's is.
    own = not on_host and numbers(facts.stack.version("rocm.system")) == (7, 2, 0)
    if facts.halo and (own if facts.of_runtime else on_host):
        return "the amd-smi of ROCm 7.2.0 is reported to show N/A for this GPU's load and power"
    return None
