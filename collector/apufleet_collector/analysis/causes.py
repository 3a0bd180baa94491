"""What changed between a good run and a bad one, and whether that follows a build."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from apufleet import stacks
from apufleet.printing.words import counted
from apufleet.v1.finding_pb2 import SUSPECT_BUILD, SUSPECT_MACHINE, Attribution, Cause
from apufleet.v1.result_pb2 import Telemetry

NOTHING = "nothing that is recorded"
# A loaded chip always meets one of its limits now and then.
_MORE_THROTTLING = 0.25
_LOWER_CLOCK = 0.97


class Peers(NamedTuple):
    """A count of other hosts that have run a case, alike in build and in being affected."""

    same_build: bool
    affected: bool
    hosts: int


def explain(
    good: Mapping[str, str],
    bad: Mapping[str, str],
    good_sensors: Telemetry | None = None,
    bad_sensors: Telemetry | None = None,
) -> Cause:
    """Describe how the stacks and sensors of two runs differ. An empty stack was not read."""
    cause = Cause(changes=stacks.differences(good, bad) if good and bad else [])
    said = [stacks.describe(cause.changes)]
    if bad_sensors is not None:
        before = {each.reason: each.ratio for each in (good_sensors or Telemetry()).throttling}
        cause.throttling.extend(
            each.reason
            for each in bad_sensors.throttling
            if each.ratio - before.get(each.reason, 0) >= _MORE_THROTTLING
        )
        if cause.throttling:
            said.append(f"throttling ({', '.join(cause.throttling)})")
    if good_sensors is not None and bad_sensors is not None:
        was, now = good_sensors.clock_hertz.mean, bad_sensors.clock_hertz.mean
        if 0 < now < _LOWER_CLOCK * was:
            cause.clock_ratio = now / was
            said.append(f"lower GPU clock ({was / 1e6:,.0f} -> {now / 1e6:,.0f} MHz)")
    cause.summary = "; ".join(filter(None, said)) or NOTHING
    return cause


def usual_stack(peers: Sequence[Mapping[str, str]]) -> dict[str, str]:
    """Return the most common value of each component among these stacks."""
    names = {name for stack in peers for name in stack}
    common = {name: Counter(stack.get(name, "") for stack in peers) for name in names}
    return {name: value for name in names if (value := common[name].most_common(1)[0][0])}


def took(cause: Cause, bad: Mapping[str, str], other: Mapping[str, str]) -> bool:
    """Whether another host's stack has the changes or, if there were none, the same build."""
    if not cause.changes:
        return stacks.build_of(other) == stacks.build_of(bad)
    return all(other.get(change.component, "") == change.after for change in cause.changes)


def attribute(groups: Iterable[Peers], which: str, *, of_speed: bool) -> Attribution:
    """The one rule for "bad build or bad machine". `which` describes the hosts of that build."""
    found = Attribution()
    for group in groups:
        if group.same_build:
            found.same_build += group.hosts
            found.same_build_affected += group.hosts * group.affected
        else:
            found.other_builds += group.hosts
            found.other_builds_affected += group.hosts * group.affected
    same = found.same_build_affected / max(found.same_build, 1)
    other = found.other_builds_affected / max(found.other_builds, 1)
    if found.same_build:
        counts = f"{found.same_build_affected} of {counted(found.same_build, 'other host')} {which}"
        counts += f" {'shows' if found.same_build_affected == 1 else 'show'} it too"
    else:
        counts = f"no other host {which} has run it"
    if found.other_builds:
        counts += f"; {found.other_builds_affected} of {counted(found.other_builds, 'host')}"
        counts += f" on other builds {'shows' if found.other_builds_affected == 1 else 'show'} it"
    # A hot room can slow hosts of every build, but it does not give them the same wrong answer.
    if same > 0.5 and (other < 0.5 or not of_speed):
        found.suspect, lead = SUSPECT_BUILD, "points to the build"
    elif found.same_build and same <= 0.25 and other <= 0.25:
        found.suspect, lead = SUSPECT_MACHINE, "points to this machine"
    else:
        lead = "cannot tell build from machine"
    found.summary = f"{lead}: {counts}"
    return found
