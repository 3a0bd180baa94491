"""Sizes drawn from a job's seed, so that a fleet's nightly runs explore."""

import math
import random

from apufleet_checks.judging.inputs import Layout

_TILES = (16, 32, 64, 128, 256)


def draw_size(rng: random.Random, most: int, least: int = 1) -> int:
    """Evenly over the orders of magnitude, and half the time on or beside the edge of a tile."""
    size = round(math.exp(rng.uniform(math.log(least), math.log(most))))
    if rng.random() < 0.5 and (tiles := [tile for tile in _TILES if tile <= size]):
        tile = rng.choice(tiles)
        size = round(size / tile) * tile + rng.choice((-1, 0, 1))
    return min(max(size, least), most)


def draw_rows(rng: random.Random, elements: int, least_width: int = 1) -> tuple[int, int]:
    """Rows and their width, with at most this many elements."""
    width = draw_size(rng, min(elements, 65536), least_width)
    return draw_size(rng, elements // width), width


def draw_layout(rng: random.Random) -> Layout:
    layouts: tuple[Layout, ...] = ("contiguous", "contiguous", "transposed", "strided", "padded")
    return rng.choice(layouts)
