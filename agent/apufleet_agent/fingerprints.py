"""The host's part of a stack's fingerprint, and the digest of the whole."""

import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path

from apufleet.v1.host_pb2 import Fingerprint
from apufleet_agent.telemetry.files import list_dir, read_text
from apufleet_agent.telemetry.gpus import find_gpus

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
_GPU_FILES = {
    "vbios": "vbios_version",
    "performance_level": "power_dpm_force_performance_level",
    "memory.vram": "mem_info_vram_total",
    "memory.gtt": "mem_info_gtt_total",
}
_BOOT_PARAMETER = re.compile(r"(?:^|\s)((?:amdgpu|ttm|amdttm)\.\w+|amd_iommu|iommu)=(\S+)")


def host_components(root: Path) -> dict[str, str]:
    found = {name: read_text(root / path) for name, path in _FILES.items()}
    for name, value in _BOOT_PARAMETER.findall(read_text(root / "proc/cmdline")):
        found[f"param.{name}"] = found.get(f"param.{name}") or value
    for index, gpu in enumerate(find_gpus(root)):
        # Without PCI addresses, so that hosts with the same stack have the same digest.
        prefix = f"gpu{index}." if index else ""
        found[f"{prefix}gfx_target"] = gpu.gfx_target
        for name, file in _GPU_FILES.items():
            found[prefix + name] = read_text(gpu.directory / file)
        for file in list_dir(gpu.directory / "fw_version"):
            name = f"{prefix}firmware.{file.removesuffix('_fw_version')}"
            found[name] = read_text(gpu.directory / "fw_version" / file)
    return {name: value for name, value in found.items() if value}


def fingerprint(components: Mapping[str, str]) -> Fingerprint:
    canonical = json.dumps(components, sort_keys=True).encode()
    return Fingerprint(digest=hashlib.sha256(canonical).hexdigest()[:32], components=components)
