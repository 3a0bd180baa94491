"""The positions of a chart's dots, ticks and baseline. The template draws them as SVG."""

import math
from typing import NamedTuple

from apufleet.printing.charts import is_contended, lettered
from apufleet.v1.history_pb2 import Point, Series

WIDTH, HEIGHT = 420, 170
LEFT, RIGHT, TOP, BOTTOM = 96, 410, 20, 148
# A narrower range would make a mountain of a steady series' noise.
_LEAST_RANGE = 0.12
_TICKS = 4


class Dot(NamedTuple):
    x: float
    y: float
    point: Point
    contended: bool
    # The name of the stack change that came just before it.
    letter: str
    letter_x: float


class Chart(NamedTuple):
    dots: list[Dot]
    # Heights, and the values there.
    ticks: list[tuple[float, float]]
    baseline: float | None

    @property
    def line(self) -> str:
        return " ".join(f"{dot.x},{dot.y}" for dot in self.dots if not dot.contended)


def lay_out(series: Series) -> Chart:
    """Lay out the chart of a series, which must have at least one point."""
    values = [point.value for point in series.points] + [series.baseline] * bool(series.baseline)
    middle = (max(values) + min(values)) / 2
    reach = max(max(values) - middle, middle * _LEAST_RANGE / 2) * 1.15
    low, high = max(middle - reach, 0), middle + reach

    def height(value: float) -> float:
        return round(BOTTOM - (value - low) / (high - low) * (BOTTOM - TOP), 1)

    gap, letters = (RIGHT - LEFT) / len(series.points), lettered(series.points)
    dots = [
        Dot(
            x=round(LEFT + gap * (at + 0.5), 1),
            y=height(point.value),
            point=point,
            contended=is_contended(point),
            letter=letters.get(at, ""),
            letter_x=round(LEFT + gap * at, 1),
        )
        for at, point in enumerate(series.points)
    ]
    step = _round_step((high - low) / _TICKS)
    ticks = [step * n for n in range(math.ceil(low / step), math.floor(high / step) + 1)]
    baseline = height(series.baseline) if series.baseline else None
    return Chart(dots, [(height(tick), tick) for tick in ticks], baseline)


def _round_step(least: float) -> float:
    unit = 10.0 ** math.floor(math.log10(least))
    return next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor >= least)
