"""Rules about the carve-out, GTT and the TTM limit."""

from apufleet.quantities import format_size
from apufleet.v1.result_pb2 import VERDICT_WARN
from apufleet_agent.doctor.driver_rules import unless_dkms
from apufleet_agent.doctor.facts import Facts, Unknown, numbers
from apufleet_agent.doctor.rules import ROCM, Evidence, Table

RULES: Table[Facts] = Table()

_GIB = 1 << 30
# The default limit is half of RAM. One well above that is somebody's choice.
_DEFAULT_SHARE = 0.55
# Far above what the kernel and a desktop hold; the reported leaks were of 35 GiB and more.
_OWNERLESS = 4 * _GIB
# What the GPU can be given of RAM, leaving the rest to the system.
_MOST = 0.95
# A carve-out is worth a visit to the BIOS if it leaves ROCm less than this of what it could have.
_ENOUGH = 0.85


@RULES.rule(
    "ttm-limit-low",
    VERDICT_WARN,
    when="gfx1151 allocates from GTT, and the TTM limit is about half of RAM or less",
    fix="Boot with ttm.pages_limit=N (amdttm.pages_limit with the DKMS driver), where N is GiB "
    "times 262144. Leave a few GiB for the system.",
    source=ROCM + "5595",
)
def _ttm_limit_low(facts: Facts) -> str | None:
    if not facts.halo or not facts.memory.allocates_from_gtt:
        return None
    if facts.ttm_limit > facts.ram * _DEFAULT_SHARE:
        return None
    return (
        f"the TTM limit lets the GPU use {format_size(facts.ttm_limit)} of "
        f"{format_size(facts.ram)} of RAM, beside a carve-out of "
        f"{format_size(facts.memory.vram_total)}"
    )


@RULES.rule(
    "ttm-wrong-module",
    VERDICT_WARN,
    when="The command line sets `pages_limit` on `ttm` while `amdttm` is in use, or the reverse",
    fix="Set pages_limit on the module in use, and reboot.",
    source=ROCM + "5595",
)
def _ttm_wrong_module(facts: Facts) -> str | None:
    ttm, boot = facts.host.sample.ttm, facts.host.boot_parameters
    asked = [name for name in ("ttm.pages_limit", "amdttm.pages_limit") if name in boot]
    if not ttm or len(asked) != 1 or asked[0] == f"{ttm.module}.pages_limit":
        return None
    if boot[asked[0]] == str(facts.ttm_limit // 4096):
        return None
    return (
        f"the kernel was booted with {asked[0]}={boot[asked[0]]}, but the driver uses "
        f"{ttm.module}, whose limit is {format_size(facts.ttm_limit)}"
    )


@RULES.rule(
    "ttm-gtt-mismatch",
    VERDICT_WARN,
    when="On an APU, the TTM limit and the size of GTT differ by more than 1 GiB",
    fix="Remove amdgpu.gttsize, set pages_limit on the kernel's command line, and reboot. "
    "A limit written after boot does not resize GTT.",
    source=ROCM + "6004",
)
def _ttm_gtt_mismatch(facts: Facts) -> str | None:
    if not facts.gpu.integrated:
        return None
    limit, gtt = facts.ttm_limit, facts.memory.gtt_total
    # Newer kernels cap GTT at RAM.
    if abs(min(limit, facts.ram) - min(gtt, facts.ram)) <= _GIB:
        return None
    return (
        f"the TTM limit is {format_size(limit)} and GTT is {format_size(gtt)}, "
        "so tools disagree, and allocations fail at the smaller"
    )


@RULES.rule(
    "gtt-above-ram",
    VERDICT_WARN,
    when="On an APU, GTT is larger than RAM",
    fix="Lower pages_limit and amdgpu.gttsize to a few GiB under RAM, or shrink the carve-out.",
    source=ROCM + "6004",
)
def _gtt_above_ram(facts: Facts) -> str | None:
    if not facts.gpu.integrated or facts.memory.gtt_total <= facts.ram:
        return None
    return (
        f"GTT is {format_size(facts.memory.gtt_total)} and RAM only {format_size(facts.ram)}, "
        "so the GPU is promised memory that does not exist"
    )


@RULES.rule(
    "carve-out-unused",
    VERDICT_WARN,
    when="The carve-out of gfx1151 is larger than the TTM limit, on a kernel up to 6.15, or "
    "under a DKMS driver that offers ROCm less",
    fix="Boot kernel 6.16.9 or later, or set a 512 MiB carve-out in the BIOS and raise the limit.",
    source=ROCM + "5444",
)
def _carve_out_unused(facts: Facts) -> str | None:
    if not facts.halo or facts.memory.allocates_from_gtt:
        return None
    if facts.host.dkms:
        if not (offered := facts.gpu.node.bank.get("size_in_bytes")):
            raise Unknown("the GPU's KFD node cannot be read")
        if offered >= 0.9 * facts.memory.vram_total:
            return None
        return unless_dkms(
            facts,
            f"{facts.host.driver} gives ROCm only {format_size(offered)}, and not the carve-out "
            f"of {format_size(facts.memory.vram_total)}",
        )
    if not (kernel := numbers(facts.host.kernel)):
        raise Unknown("the kernel's version cannot be read")
    if kernel >= (6, 16) or facts.memory.vram_total <= facts.ttm_limit:
        return None
    return (
        f"kernel {facts.host.kernel} may give ROCm only the TTM limit, "
        f"{format_size(facts.ttm_limit)}, and not the carve-out of "
        f"{format_size(facts.memory.vram_total)}"
    )


@RULES.rule(
    "large-carve-out",
    VERDICT_WARN,
    when=f"The carve-out of gfx1151 leaves ROCm under {_ENOUGH * 100:.0f} % of what the smallest "
    "would, whatever the TTM limit",
    fix="For larger models, set the smallest carve-out (UMA frame buffer) in the BIOS, and boot "
    "with ttm.pages_limit=N, where N is GiB times 262144.",
    source="https://github.com/antirez/ds4/issues/459",
)
def _large_carve_out(facts: Facts) -> str | None:
    if not facts.halo:
        return None
    carve_out, ram = facts.memory.vram_total, facts.ram
    gib = int((carve_out + ram) * _MOST / _GIB)
    if max(carve_out, ram * _MOST) >= gib * _GIB * _ENOUGH:
        return None
    usable = max(carve_out, min(facts.memory.gtt_total, ram))
    module = facts.host.sample.ttm.module if facts.host.sample.ttm else "ttm"
    return Evidence(
        f"ROCm uses the carve-out of {format_size(carve_out)} or GTT, never both, so it can have "
        f"{format_size(usable)}, and the system has {format_size(ram)} of RAM"
    ).mended_by(
        "Nothing is broken if your models fit. For larger ones, set the smallest carve-out (UMA "
        f"frame buffer) in the BIOS and boot with {module}.pages_limit={gib * _GIB // 4096}, "
        f"which gives the GPU about {gib} GiB."
    )


@RULES.rule(
    "ownerless-gtt",
    VERDICT_WARN,
    when=f"Over {_OWNERLESS // _GIB} GiB of GTT is in use that no process holds",
    fix="If it stays after the last GPU process has gone, only a reboot frees it.",
    source="https://github.com/peonist-ai/halogen-flash-server/issues/79",
)
def _ownerless_gtt(facts: Facts) -> str | None:
    # The TTM pool's freed pages are not in gtt_used, so they never look like a leak.
    memory, clients, pci = facts.memory, facts.host.sample.clients, facts.gpu.pci
    if memory.gtt_used <= _OWNERLESS:
        return None
    if not clients:
        raise Unknown("the GPU's clients cannot be listed")
    gtt, vram = (
        sum(process.memory.get((pci, domain), 0) for process in clients.processes)
        for domain in ("gtt", "vram")
    )
    # What is asked for as VRAM may be placed in GTT.
    owned = gtt + max(0, vram - memory.vram_used)
    if memory.gtt_used - owned <= _OWNERLESS:
        return None
    if clients.hidden:
        raise Unknown(
            f"{format_size(memory.gtt_used)} of GTT is in use and the processes in sight hold "
            f"{format_size(owned)}, but permissions hide other users' processes; look again as root"
        )
    if any(process.uses_kfd and not any(process.memory.values()) for process in clients.processes):
        raise Unknown("a ROCm process does not show how much memory it holds")
    return (
        f"{format_size(memory.gtt_used)} of GTT is in use, "
        f"and processes hold only {format_size(owned)}"
    )
