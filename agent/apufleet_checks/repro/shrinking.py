"""Finds the plainest and smallest form of a recipe that still fails, and where it stops failing."""

import contextlib
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from apufleet_checks.calls.call import mapped
from apufleet_checks.devices import DTYPES
from apufleet_checks.repro import code
from apufleet_checks.repro.probes import RIGHT, WRONG, Outcome
from apufleet_checks.repro.recipes import Layout, Operand, Recipe

# Dimensions of one size that change together, each as an operand's name and a position.
Axis = tuple[tuple[str, int], ...]
# It raises TimeoutError once the time is spent.
Probe = Callable[[Recipe], Outcome]

# Arguments that repeat the sizes of tensors.
_SIZES = re.compile("normalized_shape|N|C|num_weights|(bias_|input_|output_)?sizes?")
# An error this many times the limit is a failure on any run, so nothing is shrunk to less.
_CLEAR = 4
# Of more dimensions with one size, only single ones and all together are tried.
_MOST_TIED = 6
_SEEDS = 3


class Shrinker:
    def __init__(self, recipe: Recipe, outcome: Outcome, probe: Probe) -> None:
        self.recipe, self.outcome = recipe, outcome
        self._probe = probe
        self._least = min(outcome.used, _CLEAR)

    def shrink(self) -> bool:
        """Return whether it came to an end within the time."""
        try:
            if self.recipe.name.startswith(("_foreach", "_fused_")):
                self._take(_one_of_each_list(self.recipe))
            if self.recipe.op.endswith(".out"):
                rest = {key: it for key, it in self.recipe.arguments.items() if key != "out"}
                op = f"{self.recipe.op.removesuffix('.out')}.default"
                self._take(replace(self.recipe, op=op, arguments=rest))
            if code.has_public_name(self.recipe) and not self.recipe.is_attention:
                self._take(replace(self.recipe, public=True))
            self._simplify(drawn(0), drawn(-1))
            self._simplify(_contiguous)
            self._each_axis(lambda axis, _: self._take(_resized(self.recipe, axis, 1)))
            self._each_axis(self._bisect)
            self._simplify(drawn(0), drawn(-1))
            self._simplify(_contiguous)
        except TimeoutError:
            return False
        return True

    def boundary(self) -> list[str]:
        """List what a small change does to the failure, such as "fp16 is fine"."""
        found: list[str] = []
        with contextlib.suppress(TimeoutError):
            recipe = self.recipe
            # A part of the real values may fail for its values, and not for its size.
            found += self._sizes() if all(each.values for each in recipe.operands) else ()
            others = DTYPES if recipe.dtype.is_floating_point else {}
            typed = {name: _in_type(recipe, kind) for name, kind in others.items()}
            found += self._compared(typed)
            found += self._compared({"a contiguous layout": recipe.with_operands(_contiguous)})
        return found

    def _sizes(self) -> Iterator[str]:
        told: set[tuple[str, int]] = set()
        for axis, size in sorted(_axes(self.recipe), key=lambda it: (-it[1], len(it[0]))):
            if told.intersection(axis):
                continue
            # Under several seeds, or the luck of one draw would pass for a boundary.
            if all(
                self._probe(_resized(each, axis, size - 1)).symptom == RIGHT
                and (not each.seed or self._probe(each).is_like(self.outcome))
                for each in (replace(self.recipe, seed=seed) for seed in range(_SEEDS))
            ):
                told.update(axis)
                name, dim = axis[0]
                is_matrix = any(
                    len(it.shape) == 2 for it in self.recipe.operands if it.name == name
                )
                place = f"{('rows', 'columns')[dim]} in" if is_matrix else f"in dimension {dim} of"
                yield f"fails from {size:,} {place} {name}"

    def _compared(self, changed: Mapping[str, Recipe]) -> Iterator[str]:
        fared = {name: self._worst(it) for name, it in changed.items() if it != self.recipe}
        for like, one, several in (
            (Outcome(RIGHT), "is fine", "are fine"),
            (self.outcome, "fails too", "fail too"),
        ):
            if names := [name for name in fared if fared[name].is_like(like)]:
                yield f"{' and '.join(names)} {several if names[1:] else one}"

    def _worst(self, recipe: Recipe) -> Outcome:
        """Try several seeds, since a small call may be right by the luck of one draw."""
        found = (self._probe(replace(recipe, seed=seed)) for seed in range(_SEEDS))
        return next((each for each in found if each.symptom != RIGHT), Outcome(RIGHT))

    def _take(self, changed: Recipe) -> bool:
        """Keep a change if the failure stays the same."""
        if changed == self.recipe:
            return True
        found = self._probe(changed)
        if found.is_like(self.outcome) and (found.symptom != WRONG or found.used >= self._least):
            self.recipe, self.outcome = changed, found
        return self.recipe is changed

    def _simplify(self, *changes: Callable[[Operand], Operand]) -> None:
        """Make the first change that keeps the failure: to all operands, or else to each."""
        if self._take(self.recipe.with_operands(changes[0])):
            return
        for operand in self.recipe.operands:
            for change in changes:
                one = {operand.name: change(operand)}
                if self._take(self.recipe.with_operands(lambda it: one.get(it.name, it))):  # noqa: B023
                    break

    def _each_axis(self, act: Callable[[Axis, int], object]) -> None:
        tried: set[Axis] = set()
        while untried := [each for each in _axes(self.recipe) if each[0] not in tried]:
            tried.add(untried[0][0])
            act(*untried[0])

    def _bisect(self, axis: Axis, failing: int) -> None:
        passing = 1
        # Most axes are no valid change at all, or have been brought to their boundary.
        if self._take(_resized(self.recipe, axis, failing // 2)):
            failing //= 2
        elif self._take(_resized(self.recipe, axis, failing - 1)):
            passing, failing = failing // 2, failing - 1
        else:
            return
        while failing - passing > 1:
            middle = (passing + failing) // 2
            if self._take(_resized(self.recipe, axis, middle)):
                failing = middle
            else:
                passing = middle


def _axes(recipe: Recipe) -> list[tuple[Axis, int]]:
    """List what can be made smaller, with its size, the largest first."""
    by_size = defaultdict(list)
    for operand in recipe.operands:
        for dim, size in enumerate(operand.shape):
            if size > 1:
                by_size[size].append((operand.name, dim))
    found: list[tuple[Axis, int]] = []
    # Such a kernel trusts that its tensors fit one another, and that its indices are in range.
    is_unchecked = "backward" in recipe.name and not recipe.is_attention
    has_indices = any(each.limit for each in recipe.operands)
    for size, tied in sorted(by_size.items(), reverse=True):
        counts = range(len(tied), 0, -1) if len(tied) <= _MOST_TIED else [len(tied), 1]
        if not is_unchecked:
            found += [(axis, size) for n in counts for axis in itertools.combinations(tied, n)]
        elif len(dict(tied)) > 1 and not (has_indices and any(dim for _, dim in tied)):
            found.append((tuple(tied), size))
    return found


def _resized(recipe: Recipe, axis: Axis, size: int) -> Recipe:
    name, dim = axis[0]
    was = next(each.shape[dim] for each in recipe.operands if each.name == name)

    def of_operand(operand: Operand) -> Operand:
        shape = (size if (operand.name, d) in axis else n for d, n in enumerate(operand.shape))
        # Integers that come near to the size, and that do not change shape with it, index it.
        indexes = was / 2 < operand.limit <= was and operand.name not in dict(axis)
        limit = min(operand.limit, size) if indexes else operand.limit
        return replace(operand, shape=tuple(shape), limit=limit)

    changed = recipe.with_operands(of_operand)
    if any(was in each.shape for each in changed.operands):
        return changed
    sizes = {key: value for key, value in changed.arguments.items() if _SIZES.fullmatch(key)}
    sizes = mapped(sizes, lambda item: size if item == was else item)
    return replace(changed, arguments={**changed.arguments, **sizes})


def _one_of_each_list(recipe: Recipe) -> Recipe:
    """An optimizer's operators take lists, with one entry for each parameter."""

    def cut(value: Any) -> Any:
        return [value[recipe.result % len(value)]] if isinstance(value, list) and value else value

    first = next(iter(recipe.arguments.values()))
    result = recipe.result // len(first) if isinstance(first, list) else recipe.result
    arguments = {name: cut(value) for name, value in recipe.arguments.items()}
    return replace(recipe, arguments=arguments, result=result)


def drawn(which: int) -> Callable[[Operand], Operand]:
    """Return the change that gives an operand random values: 0 the plainest, -1 the most alike."""
    return lambda operand: replace(operand, values=operand.draws[which])


def _contiguous(operand: Operand) -> Operand:
    return replace(operand, layout=Layout())


def _in_type(recipe: Recipe, other: torch.dtype) -> Recipe:
    return recipe.with_operands(
        lambda each: replace(each, dtype=other) if each.dtype == recipe.dtype else each
    )
