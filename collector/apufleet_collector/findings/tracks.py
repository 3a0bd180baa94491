"""A row of `series` as the detector's Track, and back."""

import struct
from typing import Any

from apufleet_collector.analysis.baselines import Track


def load(row: Any) -> Track:
    """From anything that has the columns as attributes."""
    return Track(row.status, row.runs, row.baseline, _unpack(row.usual), _unpack(row.changed))


def columns(track: Track) -> dict[str, Any]:
    return {
        "status": track.status,
        "runs": track.runs,
        "baseline": track.baseline,
        "level": track.level if track.runs else None,
        "usual": struct.pack(f"<{len(track.usual)}f", *track.usual),
        "changed": struct.pack(f"<{len(track.changed)}f", *track.changed),
    }


def _unpack(packed: bytes) -> tuple[float, ...]:
    return struct.unpack(f"<{len(packed) // 4}f", packed)
