"""One DRM client, from /proc/PID/fdinfo/FD. See the kernel's gpu/drm-usage-stats.rst."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

# Whole lines only: a number cut short would pass for a smaller one.
_FIELD = re.compile(r"(?m)^(drm-(?:driver|pdev|client-id)|pasid):[ \t]*(\S{1,64})[ \t]*\n")
_MEMORY = re.compile(
    r"(?m)^drm-(memory|resident)-(vram|gtt):[ \t]*([0-9]{1,20})(?: ([KMG])iB)?[ \t]*\n"
)
_ENGINE = re.compile(
    r"(?m)^drm-engine-(gfx|compute|dma|dec|enc|enc_1|jpeg|vpe):[ \t]*([0-9]{1,20}) ns"
)
_SHIFT = {"": 0, "K": 10, "M": 20, "G": 30}


@dataclass(frozen=True)
class DrmClient:
    pci: str
    # The same in every descriptor that was duplicated or inherited from one open().
    id: str
    # Bytes by domain, "vram" or "gtt".
    memory: Mapping[str, int]
    # Nanoseconds of work by engine. ROCm's queues bypass the scheduler that counts these.
    engines: Mapping[str, int]


def parse_fdinfo(text: str) -> DrmClient | None:
    """Parse a descriptor's fdinfo. Return None unless it describes a client of amdgpu."""
    fields = dict(_FIELD.findall(text))
    identity = fields.get("drm-client-id") or fields.get("pasid")
    if fields.get("drm-driver") != "amdgpu" or "drm-pdev" not in fields or not identity:
        return None
    # drm-memory-* is the older name of drm-resident-*, and newer kernels print both.
    memory = {domain: int(size) << _SHIFT[unit] for _, domain, size, unit in _MEMORY.findall(text)}
    engines = {engine: int(nanoseconds) for engine, nanoseconds in _ENGINE.findall(text)}
    return DrmClient(fields["drm-pdev"], identity, memory, engines)
