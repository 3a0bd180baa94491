"""Sizes drawn from a job's seed, so that a fleet's nightly runs explore."""

import math
import random
from collections.abc import Callable, Mapping
from typing import Any

from apufleet_checks.judging.inputs import Layout

Sizes = dict[str, int]

_TILES = (16, 32, 32, 64, 128, 256)


def draw_size(rng: random.Random, most: int, least: int = 1) -> int:
    """Evenly over the orders of magnitude, and mostly at or beside a power of two or a tile."""
    size = round(math.exp(rng.uniform(math.log(least), math.log(most))))
    kind, beside = rng.random(), rng.choice((-1, 0, 1))
    edge = size
    if kind < 0.3 and size >= 6:
        edge = 2 ** round(math.log2(size)) + beside
    elif kind < 0.65 and (tiles := [tile for tile in _TILES if tile <= size]):
        tile = rng.choice(tiles)
        edge = round(size / tile) * tile + beside
    return edge if least <= edge <= most else size


def smallest(row: Mapping[str, Any]) -> Sizes:
    """The least size of each axis of a design's row that holds a range."""
    return {name: value.start for name, value in row.items() if isinstance(value, range)}


def draw_sizes(rng: random.Random, row: Mapping[str, Any], fits: Callable[[Sizes], bool]) -> Sizes:
    """A size from each of the row's ranges, shrunk within them until they fit or are the least."""
    least = dict(sorted(smallest(row).items()))
    sizes = {name: draw_size(rng, row[name][-1], low) for name, low in least.items()}
    while not fits(sizes) and (spare := [name for name in sizes if sizes[name] > least[name]]):
        name = rng.choice(spare)
        sizes[name] = draw_size(rng, sizes[name] - 1, max(least[name], sizes[name] // 4))
    return sizes


def between(*edges: int) -> tuple[range, ...]:
    """Ranges from each edge up to the next, as the values of an axis."""
    return tuple(map(range, edges, edges[1:]))


def draw_rows(rng: random.Random, elements: int, least_width: int = 1) -> tuple[int, int]:
    """Rows and their width, with at most this many elements."""
    width = draw_size(rng, min(elements, 65536), least_width)
    return draw_size(rng, elements // width), width


def draw_layout(rng: random.Random) -> Layout:
    layouts: tuple[Layout, ...] = ("transposed", "strided", "padded", "misaligned")
    return rng.choice(layouts) if rng.random() < 0.65 else "contiguous"
