"""Tells which of the host's GPUs has a name. llama.cpp gives no PCI address."""

import re

from apufleet_checks.benchmarks import peaks
from apufleet_checks.cases import Plan

_AMD = re.compile(r"\b(AMD|Radeon|RADV)\b")
# How RADV, AMDVLK and ROCm name the GPU of Strix Halo.
_STRIX_HALO = re.compile(r"gfx1151|STRIX_HALO|Radeon(\(TM\))? 80[4-6]\dS", re.IGNORECASE)


def pci_slot(plan: Plan, name: str) -> str:
    """Return the GPU's address, or "" if the name could be another's. The chips are AMD's."""
    chips = plan.host.get("chips", {})
    if _STRIX_HALO.search(name):
        found = [slot for slot, chip in chips.items() if chip.get("gfx_target") == peaks.KNOWN]
    else:
        found = list(chips) if _AMD.search(name) else []
    return str(found[0]) if len(found) == 1 else ""
