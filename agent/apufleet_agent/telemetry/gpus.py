"""Finds the host's AMD GPUs in /sys/class/drm and the KFD topology."""

import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from apufleet_agent.telemetry.files import exists, list_dir, parse_table, read_int, read_text

# By PCI device id: the name, and the architecture for when KFD does not say.
_KNOWN = {"0x1586": ("Strix Halo", "gfx1151"), "0x150e": ("Strix Point", "gfx1150")}
_AMD = "0x1002"
# The other entries are connectors, such as card1-DP-1, and render nodes.
_CARD = re.compile(r"card[0-9]+")
_UEVENT_LINE = re.compile(r"(?m)^(\w+)=(.*)$")
_PCI_ADDRESS = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
# A GPU's identity changes only when its driver is loaded again.
_IDENTITY_SECONDS = 60


class KfdNode(NamedTuple):
    properties: Mapping[str, int]
    # Names the GPU in /sys/class/kfd/kfd/proc. It differs between hosts and boots.
    gpu_id: int | None
    # Its first memory bank, whose size_in_bytes is what ROCm offers.
    bank: Mapping[str, int]


@dataclass(frozen=True)
class Gpu:
    # Card numbers change between boots; the PCI address does not.
    pci: str
    directory: Path
    device_id: str
    revision: str
    vbios: str
    # Whether its memory is the host's.
    integrated: bool
    # As loaded, such as {"mes": "0x00000080"}.
    firmware: Mapping[str, str]
    # Empty where KFD is absent, or hides the node from a reader who may not open the GPU.
    node: KfdNode

    @property
    def kfd(self) -> Mapping[str, int]:
        return self.node.properties

    @property
    def name(self) -> str:
        known = _KNOWN.get(self.device_id)
        return known[0] if known else f"AMD GPU {self.device_id}".strip()

    @property
    def gfx_target(self) -> str:
        """The true architecture, whatever HSA_OVERRIDE_GFX_VERSION says."""
        if version := self.kfd.get("gfx_target_version"):
            return f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}"
        return _KNOWN.get(self.device_id, ("", ""))[1]

    @property
    def compute_units(self) -> int | None:
        simds, each = self.kfd.get("simd_count"), self.kfd.get("simd_per_cu")
        return simds // each if simds and each else None


class GpuFinder:
    """Lists the cards each time, but reads their identities only when they have changed."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._cards: dict[str, str] = {}
        self._gpus: list[Gpu] = []
        self._stale_at = 0.0

    def find(self) -> list[Gpu]:
        cards = _cards(self._root)
        if cards != self._cards or time.monotonic() >= self._stale_at:
            nodes = _kfd_nodes(self._root)
            self._gpus = [_identify(pci, Path(cards[pci]), nodes) for pci in sorted(cards)]
            # A device that is still appearing is read again soon.
            whole = all(gpu.device_id and gpu.kfd and gpu.firmware for gpu in self._gpus)
            self._cards = cards
            self._stale_at = time.monotonic() + (_IDENTITY_SECONDS if whole else 1)
        return self._gpus


def find_gpus(root: Path) -> list[Gpu]:
    return GpuFinder(root).find()


def has_gpu(root: Path) -> bool:
    """Whether there is a GPU that torch should reach, even one whose driver failed to load."""
    return bool(_cards(root) or list_dir(root / "proc/driver/nvidia/gpus") or display_devices(root))


def display_devices(root: Path) -> list[str]:
    """The PCI addresses of AMD's display controllers, whichever driver has them."""
    devices = root / "sys/bus/pci/devices"
    return [
        name
        for name in list_dir(devices)
        if read_text(devices / name / "vendor") == _AMD
        and read_text(devices / name / "class").startswith("0x03")
    ]


def _cards(root: Path) -> dict[str, str]:
    """Return amdgpu's device directories by PCI address."""
    drm = f"{root}/sys/class/drm"
    found = {}
    for card in filter(_CARD.fullmatch, list_dir(drm)):
        uevent = dict(_UEVENT_LINE.findall(read_text(f"{drm}/{card}/device/uevent")))
        pci = uevent.get("PCI_SLOT_NAME", "")
        if uevent.get("DRIVER") == "amdgpu" and _PCI_ADDRESS.fullmatch(pci):
            found[pci] = f"{drm}/{card}/device"
    return found


def _identify(pci: str, directory: Path, nodes: Mapping[str, KfdNode]) -> Gpu:
    firmware = {
        name.removesuffix("_fw_version"): read_text(directory / "fw_version" / name)
        for name in list_dir(directory / "fw_version")
        if name.isascii()
    }
    # The driver creates these only for memory on the card.
    discrete = exists(directory / "mem_info_vram_vendor") or exists(directory / "mem_busy_percent")
    return Gpu(
        pci=pci,
        directory=directory,
        device_id=read_text(directory / "device"),
        revision=read_text(directory / "revision"),
        vbios=read_text(directory / "vbios_version"),
        integrated=not discrete,
        firmware={name: version for name, version in firmware.items() if version},
        node=nodes.get(pci, KfdNode({}, None, {})),
    )


def _kfd_nodes(root: Path) -> dict[str, KfdNode]:
    """Return KFD's GPUs by PCI address. See /sys/class/kfd/kfd/topology/nodes/N/properties."""
    topology = root / "sys/class/kfd/kfd/topology/nodes"
    nodes = {}
    for name in list_dir(topology):
        properties = parse_table(read_text(topology / name / "properties"))
        if properties.get("simd_count"):
            bus, function = divmod(properties.get("location_id", 0), 256)
            pci = f"{properties.get('domain', 0):04x}:{bus:02x}:{function >> 3:02x}.{function & 7}"
            bank = parse_table(read_text(topology / name / "mem_banks/0/properties"))
            nodes[pci] = KfdNode(properties, read_int(topology / name / "gpu_id"), bank)
    return nodes
