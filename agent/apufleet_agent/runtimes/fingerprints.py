"""The host's part of a stack's fingerprint, and the digest of the whole."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from apufleet.v1.host_pb2 import Fingerprint
from apufleet_agent.telemetry.chips import read_chip
from apufleet_agent.telemetry.files import read_text
from apufleet_agent.telemetry.gpus import Gpu, find_gpus

_FILES = {
    "kernel": "proc/sys/kernel/osrelease",
    "amdgpu.version": "sys/module/amdgpu/version",
    "bios": "sys/class/dmi/id/bios_version",
    "board": "sys/class/dmi/id/board_name",
    "board.vendor": "sys/class/dmi/id/board_vendor",
    "power_profile": "sys/firmware/acpi/platform_profile",
    # Settings made in modprobe.d show only here. amdgpu has a hundred more, which matter less.
    **{
        f"param.{module}.{name}": f"sys/module/{module}/parameters/{name}"
        for module, names in {
            "amdgpu": "cwsr_enable lockup_timeout mes noretry ppfeaturemask sched_policy",
            "ttm": "pages_limit page_pool_size",
            "amdttm": "pages_limit page_pool_size",
        }.items()
        for name in names.split()
    },
}
BOOT_PARAMETER = re.compile(r"(?:^|\s)((?:amdgpu|ttm|amdttm)\.\w+|amd_iommu|iommu)=(\S+)")


def host_components(root: Path) -> dict[str, str]:
    gpus = find_gpus(root)
    found = _identity(root, gpus)
    for prefix, gpu in _prefixed(gpus):
        chip = read_chip(gpu)
        found[f"{prefix}performance_level"] = chip.performance_level or ""
        found[f"{prefix}compute_units"] = str(chip.compute_units or "")
        found[f"{prefix}memory.clock"] = str(chip.memory_clock_megahertz or "")
        for domain in ("vram", "gtt"):
            found[f"{prefix}memory.{domain}"] = read_text(
                gpu.directory / f"mem_info_{domain}_total"
            )
    return {name: value for name, value in found.items() if value}


def host_software(root: Path) -> dict[str, str]:
    """Read all of the host's part of a build, from no file that a hung GPU could block."""
    return _identity(root, find_gpus(root))


def _identity(root: Path, gpus: Sequence[Gpu]) -> dict[str, str]:
    found = {name: read_text(root / path) for name, path in _FILES.items()}
    for name, value in BOOT_PARAMETER.findall(read_text(root / "proc/cmdline")):
        found[f"param.{name}"] = found.get(f"param.{name}") or value
    for prefix, gpu in _prefixed(gpus):
        found[f"{prefix}gfx_target"] = gpu.gfx_target
        found[f"{prefix}vbios"] = gpu.vbios
        found |= {f"{prefix}firmware.{name}": version for name, version in gpu.firmware.items()}
    return {name: value for name, value in found.items() if value}


def _prefixed(gpus: Sequence[Gpu]) -> list[tuple[str, Gpu]]:
    # Without PCI addresses, so that hosts with the same stack have the same digest.
    return [(f"gpu{index}." if index else "", gpu) for index, gpu in enumerate(gpus)]


def fingerprint(components: Mapping[str, str]) -> Fingerprint:
    canonical = json.dumps(components, sort_keys=True).encode()
    return Fingerprint(digest=hashlib.sha256(canonical).hexdigest()[:32], components=components)
