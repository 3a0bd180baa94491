"""One host against others of its build. Speeds are as in `baselines`."""

from collections.abc import Mapping, Sequence
from statistics import median
from typing import Literal, NamedTuple

from apufleet_collector.analysis.baselines import CONFIRMING_RUNS

# With fewer, the median is as likely to be the odd one out.
PEERS_NEEDED = 3
# Healthy machines of one model differ by their cooling and by the luck of their silicon.
MINIMUM_EFFECT = 0.10
_SPREADS = 4 * 1.4826
# Chips with fewer compute units are sold on the same boards.
_HARDWARE = (
    "board.vendor",
    "board",
    "memory.clock",
    "power_profile",
    "compute_units",
    "gfx_target",
)
# A healthy llama.cpp is a tenth faster or slower on Vulkan than on ROCm.
_ALIKE = (*_HARDWARE, "llama.cpp.backend")


class Norm(NamedTuple):
    level: float
    # How far below the level an outlier begins.
    margin: float
    peers: int


def cohort(components: Mapping[str, str]) -> tuple[str, ...] | None:
    """Return what hosts must share to be compared. A host that names no board has no peers."""
    return tuple(components.get(name, "") for name in _ALIKE) if components.get("board") else None


def norm(levels: Sequence[float]) -> Norm | None:
    if len(levels) < PEERS_NEEDED:
        return None
    level = median(levels)
    spread = median(abs(each - level) for each in levels)
    return Norm(level, max(MINIMUM_EFFECT, _SPREADS * spread), len(levels))


def judge(
    latest: Sequence[float], usual: Norm, accepted: float | None = None
) -> Literal["outlier", "suspected", "borderline", "normal"]:
    """Judge a host's last three runs against its peers. Only slowness counts, unless accepted."""
    line = usual.level - usual.margin
    if accepted is not None:
        line = min(line, accepted - usual.margin / 2)
    if max(latest) < line:
        return "outlier" if len(latest) >= CONFIRMING_RUNS else "suspected"
    return "normal" if median(latest) > usual.level - usual.margin / 2 else "borderline"
