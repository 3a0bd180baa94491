"""How busy the CPU is, from /proc/stat."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from apufleet_agent.telemetry.files import read_text


class CpuTimes(NamedTuple):
    """Clock ticks since boot, over all CPUs."""

    busy: int
    total: int
    cpus: int


def read_stat(root: Path) -> CpuTimes | None:
    return parse_stat(read_text(root / "proc/stat", 1 << 16))


def parse_stat(text: str) -> CpuTimes | None:
    # user nice system idle iowait irq softirq steal; guest time is part of user time.
    match = re.match(r"cpu((?: +[0-9]{1,20}){8})", text)
    if not match:
        return None
    ticks = [int(field) for field in match[1].split()]
    cpus = len(re.findall(r"(?m)^cpu[0-9]", text)) or os.cpu_count() or 1
    return CpuTimes(sum(ticks[:3]) + sum(ticks[5:7]), sum(ticks), cpus)


def busy_share(before: CpuTimes | None, after: CpuTimes | None) -> float | None:
    if not before or not after or after.total <= before.total:
        return None
    return min(max((after.busy - before.busy) / (after.total - before.total), 0.0), 1.0)
