"""From the calls that were caught to a script that has been run. Nothing here opens the GPU."""

import contextlib
import math
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from apufleet_checks.repro import catching, probes, script
from apufleet_checks.repro.catching import TENSORS
from apufleet_checks.repro.children import Child, Died
from apufleet_checks.repro.probes import CRASHES, HANGS, NO_REFERENCE, RAISES, RIGHT, WRONG, Outcome
from apufleet_checks.repro.recipes import Recipe
from apufleet_checks.repro.shrinking import Shrinker, drawn

# Seconds. Long enough for MIOpen to compile one kernel.
LONGEST_PATIENCE = 60
# Runs of a call that was right at first, and the same for each run that a failure then took.
_REPEATS, _REPEATS_A_FAILURE = 2000, 20
# The share of the time that is for shrinking. The rest is for finding the boundary.
_SHRINKING = 0.75
# Seconds for a script to import torch and open the GPU.
_START_SECONDS = 120


class Made(NamedTuple):
    script: str
    # What it shows, and whether it did when it was run.
    message: str
    reproduces: bool
    # Whether it has, or loads, values that the call really had.
    holds_tensors: bool


class Maker:
    def __init__(self, caught: Path, patience: float, beat: Callable[[], None]) -> None:
        """`caught` is a Catcher's folder. `patience` is the seconds that make a hang."""
        self._caught, self._beat = caught, beat
        self._patience = min(patience, LONGEST_PATIENCE)
        self._child = Child(lambda asked, tell: asked[0](*asked[1:], tell), beat)
        self._deadline = math.inf
        self._compares = True

    def make(
        self, ending: Outcome, directory: Path, budget: float, others: Sequence[Recipe] = ()
    ) -> Made | None:
        """`ending` is how the watched work failed. `others` are tried if no call explains that.

        Any file that the script loads goes into `directory`.
        """
        with contextlib.closing(self._child):
            if not (found := self._choose(ending, others)):
                return None
            recipe, outcome = found
            boundary, finished = [], True
            if outcome.symptom != RIGHT:
                shrinker, began = Shrinker(recipe, outcome, self._probe), time.monotonic()
                self._deadline = began + _SHRINKING * budget
                finished, self._deadline = shrinker.shrink(), began + budget
                boundary = shrinker.boundary()
                recipe, outcome = shrinker.recipe, shrinker.outcome
            if any(not each.values for each in recipe.operands):
                recipe = self._call(probes.with_own_values, recipe, self._caught)
            if any(not each.values for each in recipe.operands):
                shutil.copyfile(self._caught / TENSORS, directory / TENSORS)
            try:
                stack = self._call(probes.stack, recipe.device)
            except Died:
                stack = ""
        text = script.text(recipe, outcome, boundary, stack, self._patience)
        problem = self._why_not_shown(text, directory, outcome)
        notes = [script.headline(recipe, outcome), *boundary]
        notes += ["the time for shrinking it ran out"] * (not finished)
        notes.append(f"the script does not reproduce it: {problem}" if problem else "")
        holds_tensors = any(each.is_real for each in recipe.operands)
        return Made(text, "; ".join(filter(None, notes)), not problem, holds_tensors)

    def _choose(self, ending: Outcome, others: Sequence[Recipe]) -> tuple[Recipe, Outcome] | None:
        """Find a call that fails by itself as the whole did, or else one that was wrong there."""
        fallback = None
        if recipe := catching.caught(self._caught, catching.WRONG):
            # One limit for all elements may hide a fault among real values of all sizes.
            for each in (recipe.with_operands(drawn(0)), recipe):
                if (outcome := self._probe(each)).symptom == WRONG:
                    is_steady = self._probe(each).symptom == WRONG
                    return (each if is_steady else replace(each, repeats=_REPEATS)), outcome
            if outcome.symptom == RIGHT:
                fallback = recipe, outcome
                if (outcome := self._probe(replace(recipe, repeats=_REPEATS))).symptom == WRONG:
                    repeats = max(_REPEATS, _REPEATS_A_FAILURE * outcome.runs)
                    return replace(recipe, repeats=repeats), outcome
        kind = {RAISES: catching.RAISED, CRASHES: catching.LAST, HANGS: catching.LAST}
        suspect = (
            catching.caught(self._caught, kind[ending.symptom]) if ending.symptom in kind else None
        )
        self._compares = ending.symptom == WRONG
        for recipe in filter(None, [suspect, *others] if ending.symptom != RIGHT else []):
            outcome = self._probe(recipe)
            if outcome.symptom == NO_REFERENCE:
                outcome = self._probe(recipe, checks=False)
            if outcome.is_like(ending):
                return recipe, outcome
        return fallback

    def _probe(self, recipe: Recipe, checks: bool = True) -> Outcome:
        try:
            outcome: Outcome = self._call(
                probes.probe, recipe, self._caught, self._compares, checks, deadline=self._deadline
            )
        except Died as death:
            if death.step != probes.ON_DEVICE:
                return Outcome(NO_REFERENCE)
            return Outcome(HANGS if death.hung else CRASHES, str(death))
        if outcome.symptom == RAISES and recipe.device != "cpu":
            # After some errors, every later call in the process fails too.
            self._child.close()
        return outcome

    def _call(self, *asked: object, deadline: float = math.inf) -> Any:
        return self._child.call(asked, self._patience, deadline)

    def _why_not_shown(self, text: str, directory: Path, outcome: Outcome) -> str:
        """Run the script, and say how it failed to fail as the probe did."""
        with tempfile.TemporaryDirectory() as own, open(Path(own, "output"), "w+") as output:
            (path := Path(own, "repro.py")).write_text(text, encoding="utf-8")
            Path(own, TENSORS).symlink_to(directory.absolute() / TENSORS)
            process = subprocess.Popen([sys.executable, path], stdout=output, stderr=output)
            deadline = time.monotonic() + _START_SECONDS + self._patience
            while process.poll() is None and time.monotonic() < deadline:
                self._beat()
                time.sleep(0.05)
            has_ended = process.poll() is not None
            process.kill()
            status = process.wait()
            said = Path(own, "output").read_text(errors="replace").strip()
        signs = {RAISES: outcome.text.partition(":")[0], HANGS: "Timeout ("}
        is_alike = signs.get(outcome.symptom, "elements are wrong") in said
        if outcome.symptom == CRASHES:
            is_alike = has_ended and "Traceback (most recent call last)" not in said
        if status and is_alike:
            return ""
        return f"it ended with {said.splitlines()[-1:] or status}" if status else "it exited with 0"
