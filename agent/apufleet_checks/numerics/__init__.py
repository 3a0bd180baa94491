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
    "norms",
    "convolutions",
    "models",
)


def cases(plan: Plan) -> Iterator[Case]:
    for family in FAMILIES:
        for case in importlib.import_module(f"{__name__}.{family}").cases(plan):
            yield dataclasses.replace(case, name=f"{family.replace('_', '-')}/{case.name}")
    yield from burst_cases(plan)
