"""Cases of a kind that is known to hang or reset gfx1151. The agent reads this, so no torch."""

from apufleet_checks.patterns import matches

# By what is known: patterns of case ids.
HAZARDS = {
    "MIOpen's search for a 3-D convolution can trip the GPU's watchdog": (
        "numerics/convolutions/3d*",
    ),
    "wide, shallow products have faulted in hipBLASLt": ("numerics/matmul/plain-wide",),
    "long attention has stalled the GPU's queue": ("attention/*/*long*",),
    "large, mapped and rapid uploads have hung the GPU": ("memory/*",),
    "sustained full load has powered hosts off": ("soak/*",),
}


def hazard_of(case_id: str) -> str:
    return next((why for why, patterns in HAZARDS.items() if matches(case_id, patterns)), "")
