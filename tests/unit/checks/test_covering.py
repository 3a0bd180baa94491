"""The drawn cases meet every pair of features in a run, and most triples in a few."""

import itertools
import random
from functools import partial

import pytest

from apufleet_checks.attention import combinations
from apufleet_checks.judging.covering import design
from apufleet_checks.numerics import convolutions, pooling
from apufleet_checks.numerics.shapes import between, draw_size, draw_sizes, smallest
from tests.support.trials import cases_of, plan_for

GPU = plan_for("numerics", device="gpu")
DESIGNS = {
    "attention": (combinations.AXES, partial(combinations.allowed, GPU)),
    "convolutions": (convolutions._AXES, lambda row: convolutions._fits(GPU, row, smallest(row))),
    "pooling": (pooling._AXES, partial(pooling._allowed, GPU)),
}


def share_met(name, nights, strength):
    axes, allowed = DESIGNS[name]
    rows = [row for night in range(nights) for row in design(axes, random.Random(night), allowed)]
    assert all(map(allowed, rows))
    axes = {**axes, "dtype": ("fp32", "fp16", "bf16")}
    plain = {axis: values[0] for axis, values in axes.items()}
    met = possible = 0
    for some in itertools.combinations(axes, strength):
        seen = {tuple(row[axis] for axis in some) for row in rows}
        for values in itertools.product(*(axes[axis] for axis in some)):
            if values in seen or allowed(plain | dict(zip(some, values, strict=True))):
                met, possible = met + (values in seen), possible + 1
    return met / possible


@pytest.mark.parametrize("name", DESIGNS)
def test_one_night_meets_every_pair_and_five_most_triples(name):
    assert share_met(name, nights=1, strength=2) == 1
    assert share_met(name, nights=5, strength=3) > 0.9


def test_a_night_draws_a_bounded_number_of_convolutions_shared_among_the_types():
    drawn_cases = [
        case.run
        for case_id, case in cases_of("numerics", GPU).items()
        if case.drawn and "/convolutions/" in case_id
    ]
    assert {run.design for run in drawn_cases} == {"convolutions"}
    for seed in range(5):
        problems = [each for run in drawn_cases for each in run.problems(random.Random(seed))]
        assert 25 <= len(problems) <= 45
        assert max(each.inputs["x"].shape[0] for each in problems) >= 1000


def test_sizes_favour_the_edges_of_tiles_and_powers_of_two():
    rng = random.Random(0)
    sizes = [draw_size(rng, 5000, 100) for _ in range(2000)]
    assert min(sizes) >= 100 <= max(sizes) <= 5000
    assert sum((size + 1) % 32 <= 2 for size in sizes) > 1000
    assert {127, 128, 129, 4095, 4096, 4097} <= set(sizes)


def test_drawn_sizes_shrink_to_fit_within_their_ranges():
    row = dict(zip("ab", between(10, 100, 1000), strict=True))
    for seed in range(50):
        sizes = draw_sizes(random.Random(seed), row, lambda sizes: sizes["a"] * sizes["b"] < 2000)
        assert sizes["a"] * sizes["b"] < 2000
        assert (sizes["a"] in row["a"], sizes["b"] in row["b"]) == (True, True)
