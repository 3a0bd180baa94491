"""The most tokens a second that the memory bus allows. Broken builds have run faster than that."""

from collections.abc import Mapping
from typing import Any

from apufleet_checks.benchmarks import peaks
from apufleet_checks.cases import Trial, Untestable
from apufleet_checks.llm import gpu_names


def require_possible(trial: Trial, tokens_a_second: float, bytes_per_token: int) -> None:
    """Raise if one sequence cannot be generated so fast, and otherwise record its `peak_share`.

    Call it after recording the throughput, which must be a case's first measurement. It does
    nothing unless the device's `pci_slot` or `description` tells which of the host's chips it is.
    """
    bus = peaks.bus_of(_chip(trial))
    if not bus or bytes_per_token < peaks.UNCACHED_BYTES:
        return
    ceiling = bus / (bytes_per_token - peaks.CACHE_BYTES)
    if tokens_a_second > ceiling:
        trial.measurements.clear()
        raise Untestable(
            f"measured {tokens_a_second:.4g} tokens/s, above the {ceiling:.4g} that this chip's "
            f"{bus / 1e9:.0f} GB/s allow at {bytes_per_token / 1e9:.3g} GB a token: part of the "
            "work was left out, or the driver reports wrong clocks"
        )
    trial.measure("peak_share", tokens_a_second / ceiling, "1")


def _chip(trial: Trial) -> Mapping[str, Any]:
    if trial.device.name == "cpu":
        return {}
    name = getattr(trial.device, "description", "")
    slot = trial.device.pci_slot or gpu_names.pci_slot(trial.plan, name)
    return peaks.chip_of(trial.plan, slot) if slot else {}
