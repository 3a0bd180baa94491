"""Numbered pages, for lists that are sorted in memory. The API's lists have tokens instead."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Page(Generic[T]):
    items: Sequence[T]
    # From 1.
    number: int
    last: int
    # The items on all pages.
    total: int


def cut(items: Sequence[T], size: int, asked: str | None) -> Page[T]:
    """Return the page nearest to the one asked for, or the first if that is no number."""
    last, digits = max(-(-len(items) // size), 1), (asked or "")[:6]
    number = min(max(int(digits), 1), last) if digits.isascii() and digits.isdigit() else 1
    return Page(items[(number - 1) * size : number * size], number, last, len(items))
