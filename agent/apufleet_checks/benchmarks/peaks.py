"""What a chip could do in theory, from this host's own count of compute units and its clocks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from apufleet_checks.cases import Plan, Trial

if TYPE_CHECKING:
    import torch

KNOWN = "gfx1151"
# By a type's bytes, the operations a clock and compute unit: dual-issue FMA in fp32, and WMMA in
# the half types.
_OPERATIONS = {4: 256, 2: 512}
# The driver shows LPDDR5X-8000 as 1000 MHz.
_TRANSFERS_PER_CLOCK = 8
_BUS_BITS = 256
# The L3.
CACHE_BYTES = 32 << 20
# A smaller buffer measures the cache, which may well beat the memory bus.
UNCACHED_BYTES = 8 * CACHE_BYTES


def arithmetic(trial: Trial, dtype: torch.dtype) -> float | None:
    """FLOP/s, or None if the chip is unknown."""
    chip = _chip(trial)
    clocks = chip.get("compute_units", 0) * chip.get("max_clock_hertz", 0)
    return _OPERATIONS[dtype.itemsize] * clocks or None


def memory(trial: Trial) -> float | None:
    """B/s of reads and writes together, or None if the chip is unknown."""
    return bus_of(_chip(trial))


def bus_of(chip: Mapping[str, Any]) -> float | None:
    transfers = chip.get("memory_clock_hertz", 0) * _TRANSFERS_PER_CLOCK
    return transfers * chip.get("memory_bus_bits", _BUS_BITS) / 8 or None


def chip_of(plan: Plan, pci_slot: str, architecture: str = "") -> Mapping[str, Any]:
    """The host's chip at this address, or else its only one of that kind. Empty if not KNOWN."""
    chips: Mapping[str, Mapping[str, Any]] = plan.host.get("chips", {})
    if pci_slot:
        found = [chip for address, chip in chips.items() if address.startswith(pci_slot)]
    else:
        found = [chip for chip in chips.values() if chip.get("gfx_target") == architecture]
    return found[0] if len(found) == 1 and found[0].get("gfx_target") == KNOWN else {}


def _chip(trial: Trial) -> Mapping[str, Any]:
    device = trial.device
    return chip_of(trial.plan, device.pci_slot, device.architecture) if device.is_gpu else {}
