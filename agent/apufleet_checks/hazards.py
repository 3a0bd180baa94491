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
    "sustained full load has powered hosts off": ("soak/*", "stress/*"),
    "kernels have written out of bounds past 2 GiB": ("numerics/huge/*",),
    "the capture of a graph has hung the GPU": ("compile/graph/*",),
    "a large batch can queue enough work to trip the GPU's watchdog": (
        # From 2,000 on.
        "train/cnn/*/[2-9][0-9][0-9][0-9]",
        "train/cnn/*/[1-9][0-9][0-9][0-9][0-9]*",
    ),
}


def hazard_of(case_id: str) -> str:
    return next((why for why, patterns in HAZARDS.items() if matches(case_id, patterns)), "")
