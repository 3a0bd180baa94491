"""Finds the host's AMD GPUs in /sys/class/drm and the KFD topology."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from apufleet_agent.telemetry.files import list_dir, parse_table, read_text

_NAMES = {"0x1586": "Strix Halo", "0x150e": "Strix Point"}
_AMD = "0x1002"


@dataclass(frozen=True)
class Gpu:
    # Card numbers change between boots; the PCI address does not.
    pci: str
    directory: Path
    device_id: str
    # Whether its memory is the host's.
    integrated: bool
    # Its node's properties in the KFD topology. Empty where KFD is absent or hides the node.
    kfd: Mapping[str, int]

    @property
    def name(self) -> str:
        return _NAMES.get(self.device_id, f"AMD GPU {self.device_id}".strip())

    @property
    def gfx_target(self) -> str:
        """The true architecture, whatever HSA_OVERRIDE_GFX_VERSION says."""
        version = self.kfd.get("gfx_target_version")
        return f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}" if version else ""


def find_gpus(root: Path) -> list[Gpu]:
    drm = root / "sys/class/drm"
    nodes = _kfd_nodes(root)
    found = {}
    # The other entries are connectors, such as card1-DP-1, and render nodes.
    for card in filter(re.compile(r"card[0-9]+").fullmatch, list_dir(drm)):
        directory = drm / card / "device"
        uevent = dict(re.findall(r"(?m)^(\w+)=(.*)$", read_text(directory / "uevent")))
        if uevent.get("DRIVER") == "amdgpu" and (pci := uevent.get("PCI_SLOT_NAME")):
            # The driver creates these only for memory on the card.
            discrete = any(
                os.path.exists(directory / name)
                for name in ("mem_info_vram_vendor", "mem_busy_percent")
            )
            device_id = read_text(directory / "device")
            found[pci] = Gpu(pci, directory, device_id, not discrete, nodes.get(pci, {}))
    return [found[pci] for pci in sorted(found)]


def has_gpu(root: Path) -> bool:
    """Whether there is a GPU that torch should reach, even one whose driver failed to load."""
    devices = root / "sys/bus/pci/devices"
    return bool(
        find_gpus(root)
        or list_dir(root / "proc/driver/nvidia/gpus")
        or any(
            read_text(devices / name / "vendor") == _AMD
            and read_text(devices / name / "class").startswith("0x03")
            for name in list_dir(devices)
        )
    )


def _kfd_nodes(root: Path) -> dict[str, dict[str, int]]:
    """By PCI address. See /sys/class/kfd/kfd/topology/nodes/N/properties."""
    topology = root / "sys/class/kfd/kfd/topology/nodes"
    nodes = {}
    for name in list_dir(topology):
        properties = parse_table(read_text(topology / name / "properties"))
        if properties.get("simd_count"):
            bus, function = divmod(properties.get("location_id", 0), 256)
            pci = f"{properties.get('domain', 0):04x}:{bus:02x}:{function >> 3:02x}.{function & 7}"
            nodes[pci] = properties
    return nodes
