"""Finds which switches cure a failing case, from rounds of it in fresh workers."""

import math
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence

from apufleet.printing.words import counted
from apufleet.v1.result_pb2 import (
    VERDICT_FAIL,
    VERDICT_PASS,
    VERDICT_SKIP,
    VERDICT_WARN,
    WITHHELD_HAZARDOUS,
    CaseResult,
    Verdict,
)
from apufleet_checks.switches import Switch

# Runs the case a few times in a fresh worker, and returns the first result that is no pass, if any.
Round = Callable[[Switch | None], Awaitable[CaseResult]]

# With no switch, rounds go on until so many have failed, or so many have run.
_FAILURES, _MOST_ROUNDS = 4, 16
# With one, at most so many. A fault that needs more is too rare to judge a cure by.
_MOST_PASSES = 60
# The chance with which a switch that does nothing may be taken for a cure.
_CHANCE = 0.005


class Undecided(Exception):
    """No switch can be judged."""


def passes_needed(failures: int, rounds: int) -> int | None:
    """Return the rounds that a switch must pass, by Fisher's exact test against these."""
    for passes in range(1, _MOST_PASSES + 1):
        if math.comb(rounds, failures) / math.comb(rounds + passes, failures) <= _CHANCE:
            return passes
    return None


async def baseline(run: Round, seconds: float) -> tuple[int, str]:
    """Return `passes_needed`, and how often the case fails with no switch."""
    failures, rounds, deadline = 0, 0, time.monotonic() + seconds
    while failures < _FAILURES and rounds < _MOST_ROUNDS:
        failures, rounds = failures + await _fails(run), rounds + 1
        # Each round of a hang takes minutes.
        if time.monotonic() > deadline and (failures == 0 or passes_needed(failures, rounds)):
            break
    rate = f"{failures} of {counted(rounds, 'fresh worker')}"
    if not (needed := passes_needed(failures, rounds)):
        raise Undecided(f"it failed again in {rate}, which is too seldom to tell a cure from luck")
    return needed, rate


async def try_switch(run: Round, switch: Switch, passes: int) -> tuple[Verdict.ValueType, str]:
    """Return a pass for a cure, a warning for none, or a skip if the switch cannot be tried."""
    for _ in range(passes):
        if (result := await run(switch)).verdict == VERDICT_FAIL:
            return VERDICT_WARN, f"it still fails with: {switch.line}"
        if result.withheld == WITHHELD_HAZARDOUS:
            raise Undecided(f"the case could not be run again: {_headline(result)}")
        if result.verdict != VERDICT_PASS:
            return VERDICT_SKIP, f"it cannot be run with: {switch.line} ({_headline(result)})"
    # A fault may have ended by itself, as with the heat that caused it.
    for _ in range(passes):
        if await _fails(run):
            return (
                VERDICT_PASS,
                f"it passed in {counted(passes, 'fresh worker')} with: {switch.line}",
            )
    raise Undecided("the failure has stopped by itself")


def answer(
    case_id: str, switches: Sequence[Switch], found: Mapping[str, Verdict.ValueType]
) -> tuple[Verdict.ValueType, str]:
    """Sum up the switches' verdicts, which are by name."""
    if cures := [each.line for each in switches if found.get(each.name) == VERDICT_PASS]:
        which = "any one of these" if cures[1:] else "this"
        return VERDICT_PASS, "\n".join([f"{case_id} passes with {which}:", *cures])
    if tried := [each.name for each in switches if found[each.name] == VERDICT_WARN]:
        return VERDICT_WARN, f"no switch cures {case_id}; tried {', '.join(tried)}"
    return VERDICT_SKIP, f"no switch could be tried on {case_id}"


async def _fails(run: Round) -> bool:
    """Whether a round with no switch fails."""
    if (result := await run(None)).verdict not in (VERDICT_PASS, VERDICT_FAIL):
        raise Undecided(f"the case could not be run again: {_headline(result)}")
    return result.verdict == VERDICT_FAIL


def _headline(result: CaseResult) -> str:
    return result.message.partition("\n")[0]
