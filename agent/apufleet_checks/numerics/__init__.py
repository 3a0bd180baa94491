"""The `numerics` check: what inference and training use, forward and backward, against float64.

Kernels are chosen by shape and layout, so each family varies both. A family is one module with a
`cases(plan)` function, and its name is the first part of its cases' names.
"""

import dataclasses
import importlib
from collections.abc import Iterator

from apufleet_checks.cases import Case, Plan
from apufleet_checks.soak import burst_cases

# The host comes first, since every reference is computed there. Convolutions come late: MIOpen
# is the likeliest to crash, which would end the check.
FAMILIES = (
    "host",
    "casts",
    "matmul",
    "elementwise",
    "reductions",
    "softmax",
    "losses",
    "non_finite",
    "sorting",
    "indexing",
    "sampling",
    "optimizers",
    "pooling",
    "fft",
    "norms",
    "convolutions",
    "models",
    "recurrent",
    "quantized",
    "huge",
)
# The cases for which MIOpen or rocFFT compiles a kernel for each shape.
_COMPILED = ("fft/", "norms/batch-", "convolutions/", "models/cnn", "recurrent/")


def cases(plan: Plan) -> Iterator[Case]:
    for family in FAMILIES:
        if family == "recurrent":
            # Before the families that few users need, and that a library may crash in.
            yield from burst_cases(plan)
        for case in importlib.import_module(f"{__name__}.{family}").cases(plan):
            name = f"{family.replace('_', '-')}/{case.name}"
            compiles = plan.on_gpu and name.startswith(_COMPILED)
            yield dataclasses.replace(case, name=name, compiles=compiles)
