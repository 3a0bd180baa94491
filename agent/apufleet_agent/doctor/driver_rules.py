"""Rules about the kernel, the driver, the firmware and the GPU's present clients."""

import re
from collections.abc import Iterator

from apufleet.v1.result_pb2 import VERDICT_FAIL, VERDICT_WARN
from apufleet_agent.doctor.facts import Facts, Host, Unknown, numbers
from apufleet_agent.doctor.rules import AMD_GUIDE, ROCM, THE_ROCK, Table, WeakEvidence, joined
from apufleet_agent.telemetry.sensors import Quantity

# These need no working GPU.
BUS_RULES: Table[Host] = Table()
RULES: Table[Facts] = Table()

# What KFD reports for gfx1151 before the fix to its count of registers.
_UNFIXED_CWSR_SIZE = 19169280
# Stuck at 100 %, the package draws 30 to 59 W; at work, about 120 W.
_IDLE_WATTS = 60
# A power-limited board works at less than that. But stuck, it moves about 1 GB/s, and at work 50.
_IDLE_TRAFFIC = 5e9
# More than a desktop holds, so probably a model.
_MODEL_BYTES = 4 << 30
_REMOVE_DKMS = (
    "Remove the packages amdgpu-dkms and amdgpu-dkms-firmware, rebuild the initramfs and reboot "
    "into kernel 6.18.4 or later (Ubuntu: OEM 6.14.0-1018, HWE 6.17.0-19). From then on, give "
    "amdgpu-install --no-dkms, and set pages_limit on ttm, not amdttm."
)


@BUS_RULES.rule(
    "no-driver",
    VERDICT_FAIL,
    when="An AMD GPU is on the PCI bus, and amdgpu is not bound to it",
    fix="Look for amdgpu in `journalctl -k`. Remove nomodeset and any blacklist entry, and install "
    "a current kernel and linux-firmware.",
    source=AMD_GUIDE,
)
def _no_driver(host: Host) -> str | None:
    working = {gpu.pci for gpu in host.sample.gpus}
    missing = {pci: driver for pci, driver in host.drivers.items() if pci not in working}
    evidence = "; ".join(
        f"the AMD GPU at {pci} is bound to {driver or 'no driver'}"
        for pci, driver in missing.items()
        if driver != "amdgpu"
    )
    if missing and not evidence:
        raise Unknown(f"amdgpu shows no card for {', '.join(missing)}, so no GPU rule was tried")
    # Beside a working GPU, it may be meant for a virtual machine.
    return WeakEvidence(evidence) if working else evidence


@RULES.rule(
    "dkms-driver",
    VERDICT_WARN,
    when="AMD's DKMS driver is loaded in place of the kernel's, on gfx1150 to gfx1153",
    fix=_REMOVE_DKMS,
    source=ROCM + "6143",
)
def _dkms_driver(facts: Facts) -> str | None:
    if not facts.host.dkms or not facts.target.startswith("gfx115"):
        return None
    return (
        f"{facts.host.driver} has replaced the kernel's own driver, which is the one that AMD "
        f"advises for {facts.target}; the fixes of kernel {facts.host.kernel} are not in use"
    )


def unless_dkms(facts: Facts, evidence: str) -> str:
    """Change the fix for a problem that a newer kernel cures only with its own driver."""
    return joined([evidence]).mended_by(_REMOVE_DKMS) if facts.host.dkms else evidence


@RULES.rule(
    "mes-firmware",
    VERDICT_FAIL,
    when="gfx1151 has loaded MES firmware 0x83",
    fix="Install linux-firmware 20260110 or later (or 20251111), remove any amdgpu-dkms-firmware "
    "package, rebuild the initramfs and reboot.",
    source=ROCM + "5724",
    hangs=lambda _: True,
)
def _mes_firmware(facts: Facts) -> str | None:
    if not facts.halo:
        return None
    if not re.fullmatch(r"0x[0-9a-fA-F]+", loaded := facts.gpu.firmware.get("mes", "")):
        raise Unknown("the loaded MES firmware's version cannot be read")
    # The driver keeps the version in the low 12 bits, and those of its interfaces above them.
    if int(loaded, 16) & 0xFFF == 0x83:
        return "the GPU runs MES firmware 0x83, which hangs or faults on basic tensor work"
    return None


def has_wave_save_fix(facts: Facts) -> bool:
    """Whether the kernel has the fix, going by KFD, since distributions backport it."""
    return facts.gpu.kfd.get("cwsr_size", 0) not in (0, _UNFIXED_CWSR_SIZE)


def _release_has_fix(host: Host) -> bool:
    """Whether a release meets AMD's minimums, which include Ubuntu's OEM and HWE kernels."""
    kernel = host.kernel
    if host.dkms:
        return False
    if oem := re.fullmatch(r"6\.14\.0-(\d{1,9})-oem", kernel):
        return int(oem[1]) >= 1018
    if hwe := re.fullmatch(r"6\.17\.0-(\d{1,9})-generic", kernel):
        return int(hwe[1]) >= 19
    return numbers(kernel) >= (6, 18, 4)


def saves_waves(facts: Facts) -> bool:
    return facts.host.parameters["amdgpu.cwsr_enable"] != "0"


def _wave_save_hangs(facts: Facts) -> bool:
    """Whether to expect hangs.

    Not with the workaround, nor if a kernel that should have the fix only fails to say so.
    """
    reported = bool(facts.gpu.kfd.get("cwsr_size"))
    return saves_waves(facts) and (reported or not _release_has_fix(facts.host))


@RULES.rule(
    "wave-save",
    VERDICT_FAIL,
    when="KFD reports no wave save size for gfx1151, or the old one. A warning if only the "
    "kernel's version says so, if that version should have the fix, or with `cwsr_enable=0`",
    fix="Boot kernel 6.18.4 or later (Ubuntu: OEM 6.14.0-1018, HWE 6.17.0-19) and use ROCm 7.2.x "
    "or 7.11 and later. Until then boot with amdgpu.cwsr_enable=0, and give Ollama Vulkan.",
    source=THE_ROCK + "2991",
    hangs=_wave_save_hangs,
)
def _wave_save(facts: Facts) -> str | None:
    host = facts.host
    if not facts.halo or has_wave_save_fix(facts):
        return None
    if not facts.gpu.kfd:
        if host.dkms or not numbers(host.kernel) or _release_has_fix(host):
            raise Unknown("the GPU's KFD node cannot be read")
        return WeakEvidence(f"{host.driver} predates the wave save fix, and KFD cannot be asked")
    size = facts.gpu.kfd.get("cwsr_size")
    evidence = (
        f"on {host.driver}, KFD reports "
        f"{f'the old cwsr_size, {size}' if size else 'no cwsr_size'}: without the wave save fix "
        "the GPU hangs under load, and Ollama may silently use the CPU"
    )
    if not saves_waves(facts):
        evidence = WeakEvidence(f"{evidence}; cwsr_enable=0 works around the hangs")
    elif not size and _release_has_fix(host):
        evidence = WeakEvidence(evidence)
    return unless_dkms(facts, evidence)


@RULES.rule(
    "wave-save-off",
    VERDICT_WARN,
    when="`amdgpu.cwsr_enable=0` is still set on a kernel that has the fix",
    fix="Once every runtime is ROCm 7.2.x or 7.11 and later, remove amdgpu.cwsr_enable=0.",
    source=ROCM + "6273",
)
def _wave_save_off(facts: Facts) -> str | None:
    off = facts.host.parameters["amdgpu.cwsr_enable"] == "0"
    if facts.halo and off and has_wave_save_fix(facts):
        return "amdgpu.cwsr_enable is 0 on a kernel that needs no such workaround"
    return None


def _stuck_at_full_load(facts: Facts) -> tuple[str, int]:
    """Return the symptom of a GPU stuck at full load, if any, and the ROCm processes' count."""
    if not facts.halo:
        return "", 0
    sensors = facts.host.sample.sensors.get(facts.gpu.pci)
    if not sensors or sensors.busy is None or sensors.socket_power is None:
        raise Unknown("the GPU's load or power cannot be read")
    if sensors.busy < 0.99 or sensors.socket_power >= _IDLE_WATTS:
        return "", 0
    traffic = sensors.parts(Quantity.DRAM_TRAFFIC)
    # A count at its ceiling reads as absent.
    if traffic and (len(traffic) < 2 or sum(traffic.values()) >= _IDLE_TRAFFIC):
        return "", 0
    if not (clients := facts.host.sample.clients):
        raise Unknown("the GPU's clients cannot be listed")
    elsewhere = {
        process.pid
        for process in clients.processes
        if process.memory and all(pci != facts.gpu.pci for pci, _ in process.memory)
    }
    count = sum(each.uses_kfd and each.pid not in elsewhere for each in clients.processes)
    if clients.hidden and not count:
        raise Unknown("permissions hide other users' processes")
    return f"the GPU reads {sensors.busy:.0%} busy at only {sensors.socket_power:.0f} W", count


@RULES.rule(
    "busy-while-idle",
    VERDICT_WARN,
    when=f"gfx1151 is fully busy under {_IDLE_WATTS} W and 5 GB/s, with two or more ROCm processes",
    fix="If they are idle, stop all but one, or try GPU_MAX_HW_QUEUES=1. Judge load by power.",
    source=ROCM + "6639",
)
def _busy_while_idle(facts: Facts) -> str | None:
    symptom, count = _stuck_at_full_load(facts)
    return f"{symptom}, as it does when {count} ROCm processes sit idle" if count > 1 else None


@RULES.rule(
    "stalled-queue",
    VERDICT_WARN,
    when=f"gfx1151 is fully busy under {_IDLE_WATTS} W and 5 GB/s, with one ROCm process",
    fix="Unless a power limit explains it, see whether the process makes progress, and restart it "
    "if not. The kernel logs nothing for this hang.",
    source=ROCM + "6437",
)
def _stalled_queue(facts: Facts) -> str | None:
    symptom, count = _stuck_at_full_load(facts)
    return f"{symptom}, as it does when its one ROCm process hangs" if count == 1 else None


def _clients_with(facts: Facts, variable: str) -> Iterator[tuple[str, str]]:
    """Yield the name of each ROCm client that has the variable, and its value."""
    if not (clients := facts.host.sample.clients):
        raise Unknown("the GPU's clients cannot be listed")
    users = [process for process in clients.processes if process.uses_kfd]
    known = [(user, facts.host.client_variables.get(user.pid)) for user in users]
    for user, variables in known:
        if variables and variable in variables:
            yield f"{user.name} (pid {user.pid})", variables[variable]
    if any(variables is None for _, variables in known):
        raise Unknown("the environment of a ROCm process cannot be read")


@RULES.rule(
    "managed-memory",
    VERDICT_WARN,
    when="A ROCm process on gfx1151 has `GGML_CUDA_ENABLE_UNIFIED_MEMORY`, with any value",
    fix="Unset the variable and restart the process. Setting it to 0 still turns it on.",
    source="https://github.com/ggml-org/llama.cpp/issues/26148",
)
def _managed_memory(facts: Facts) -> str | None:
    variable = "GGML_CUDA_ENABLE_UNIFIED_MEMORY"
    if facts.halo and (client := next(_clients_with(facts, variable), None)):
        return f"{client[0]} has {variable}, which corrupts some models' output"
    return None


@RULES.rule(
    "client-override",
    VERDICT_WARN,
    when="A ROCm process on gfx1151 has an `HSA_OVERRIDE_GFX_VERSION` other than 11.5.1",
    fix="Remove the variable from that service, and give it a build for gfx1151.",
    source="https://github.com/unslothai/unsloth/pull/8480",
)
def _client_override(facts: Facts) -> str | None:
    if not facts.halo:
        return None
    for name, value in _clients_with(facts, "HSA_OVERRIDE_GFX_VERSION"):
        if value not in ("", "11.5.1"):
            return f"{name} has HSA_OVERRIDE_GFX_VERSION={value} on gfx1151"
    return None


@RULES.rule(
    "vulkan-timeout",
    VERDICT_WARN,
    when="A Vulkan process holds a model on gfx1151, on a driver from Linux 7 with the default "
    "job timeout",
    fix="If long prompts end in ErrorDeviceLost, use a smaller batch or boot with "
    "amdgpu.lockup_timeout=20000.",
    source="https://github.com/ggml-org/llama.cpp/issues/25664",
)
def _vulkan_timeout(facts: Facts) -> str | None:
    host, name = facts.host, "amdgpu.lockup_timeout"
    changed = host.parameters[name] or host.boot_parameters.get(name)
    # The DKMS driver is numbered after the kernel that it was taken from.
    if not facts.halo or changed or numbers(host.dkms or host.kernel) < (7,):
        return None
    if not host.sample.clients:
        raise Unknown("the GPU's clients cannot be listed")
    for process in host.sample.clients.processes:
        if not process.uses_kfd and sum(process.memory.values()) > _MODEL_BYTES:
            return f"{process.name} works without ROCm, and {host.driver} allows a job 2 s"
    return None


@RULES.rule(
    "amdvlk",
    VERDICT_WARN,
    when="The AMDVLK Vulkan driver is installed on a gfx1151 host",
    fix="Remove AMDVLK, or give Vulkan programs AMD_VULKAN_ICD=RADV.",
    source="https://github.com/kyuz0/amd-strix-halo-toolboxes",
)
def _amdvlk(facts: Facts) -> str | None:
    if facts.halo and (path := facts.host.amdvlk):
        return f"{path} lets AMDVLK take over from RADV, and it can be far slower on prompts"
    return None
