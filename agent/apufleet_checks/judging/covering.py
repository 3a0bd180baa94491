"""Drawn cases that vary all of an op's axes together, by a covering design.

Real faults tend to need two or three features at once. So each run meets every pair of values of
any two axes, in about as many problems as its two longest axes have pairs. The rest of each
problem differs from seed to seed, which meets most triples within a few runs.
"""

import itertools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from apufleet_checks.cases import Case, Plan
from apufleet_checks.devices import DTYPES
from apufleet_checks.judging.problems import Problem
from apufleet_checks.judging.verdicts import Judged

# Each axis lists first a value that goes with anything.
Axes = Mapping[str, Sequence[Any]]
# One value for each axis.
Row = dict[str, Any]


def design(axes: Axes, rng: random.Random, allowed: Callable[[Row], bool] = bool) -> list[Row]:
    """Rows that hold every allowed pair of values. The type is one more axis, "dtype".

    It is greedy: each row starts from a pair that is still missing, and then takes for each other
    axis the value that adds the most.
    """
    axes = {**axes, "dtype": tuple(DTYPES)}
    plain = {name: values[0] for name, values in axes.items()}
    pairs = [
        ((first, one), (second, other))
        for first, second in itertools.combinations(axes, 2)
        for one, other in itertools.product(axes[first], axes[second])
    ]
    rng.shuffle(pairs)
    # The pairs of the longest axes are the hardest to meet in passing.
    pairs.sort(key=lambda pair: -len(axes[pair[0][0]]) * len(axes[pair[1][0]]))
    met: set[tuple[tuple[str, Any], tuple[str, Any]]] = set()
    rows = []
    for pair in pairs:
        if pair in met or not allowed(plain | (row := dict(pair))):
            continue
        for name in rng.sample(list(axes), len(axes)):
            if name not in row:
                values = rng.sample(axes[name], len(axes[name]))
                values.sort(key=lambda v: sum(((name, v), each) in met for each in row.items()))
                row[name] = next(v for v in values if allowed(plain | row | {name: v}))
        met.update(itertools.permutations(row.items(), 2))
        rows.append(row)
    return rows


def covering_cases(
    plan: Plan,
    name: str,
    axes: Axes,
    build: Callable[[Row, random.Random], Problem],
    allowed: Callable[[Row], bool] = bool,
    parts: Mapping[str, Callable[[Row], bool]] | None = None,
) -> Iterator[Case]:
    """The cases that share one design: one for each type, in each of `parts`.

    `name` seeds the design. `parts` gives the rows of each case by its name, by default "drawn".
    """
    for part, holds in (parts or {"drawn": bool}).items():
        for dtype in plan.params["dtypes"]:

            def problems(
                rng: random.Random, holds: Callable[[Row], bool] = holds, dtype: str = dtype
            ) -> list[Problem]:
                seeded = [(row, rng.random()) for row in design(axes, rng, allowed)]
                mine = [(row, seed) for row, seed in seeded if row["dtype"] == dtype and holds(row)]
                return [build(row, random.Random(seed)) for row, seed in mine]

            yield Case(f"{part}/{dtype}", Judged(problems, dtype, name), drawn=True)
