"""Which troubles are told now, and which of them share a message. Pure functions."""

from collections import defaultdict
from collections.abc import Iterable, Sequence, Set
from datetime import datetime, timedelta
from typing import NamedTuple

from apufleet_collector.notify.troubles import KINDS, Trouble

# A message waits for further hosts of its cause for at most this long.
_GATHERING = timedelta(minutes=2)
# Hosts that follow after that are summed up this much later, which is beyond a night's runs.
SUMMING_UP = timedelta(hours=12)
# Troubles that only look alike get this many messages before they count as one cause.
_UNCERTAIN_MESSAGES = 3
# More messages than this at one moment become one.
_MOST_AT_ONCE = 5
# After this many in an hour, what is due shares one message every so often.
_MANY_AN_HOUR = 12
_SLOW_PACE = timedelta(minutes=15)


class Group(NamedTuple):
    """Troubles of one cause that have all begun, or all ended."""

    # The heaviest first.
    troubles: Sequence[Trouble]
    # How many other hosts the cause still affects.
    others: int
    # Whether any hosts that follow will wait to be summed up.
    last_for_now: bool

    @property
    def ended(self) -> bool:
        return self.troubles[0].ended_at is not None

    @property
    def hosts(self) -> frozenset[int]:
        return frozenset(each.host_id for each in self.troubles)


class Plan(NamedTuple):
    # The groups of each message, the gravest first.
    messages: Sequence[Sequence[Group]]
    # Troubles that add nothing to what has been told of their host and cause.
    covered: Sequence[Trouble]


def plan(
    troubles: Sequence[Trouble], at_work: Set[int], turned_on: datetime, now: datetime
) -> Plan:
    """Decide what to tell.

    `at_work` has the hosts that are running a job. All that began before notifications were
    `turned_on` is one message.
    """
    by_cause = defaultdict(list)
    for each in troubles:
        by_cause[each.cause].append(each)
    ready: list[Group] = []
    coming: list[Group] = []
    covered = []
    for alike in by_cause.values():
        named = {each.host_id: each for each in alike if each.announced and not each.ended_at}
        owed = [each for each in alike if each.due_at]
        covered += [each for each in owed if not each.ended_at and each.host_id in named]
        begun = [each for each in owed if not each.ended_at and each.host_id not in named]
        for members in (begun, [each for each in owed if each.ended_at]):
            if group := _group(members, alike, now):
                (ready if _is_ripe(group, at_work, now) else coming).append(group)
    recent = _told_within(troubles, timedelta(hours=1), now)
    busy = len(recent) >= _MANY_AN_HOUR
    if busy and now - max(recent) < _SLOW_PACE:
        return Plan([], covered)
    messages: list[list[Group]] = []
    # Good news goes first, so that the last word on a host is never better than the truth.
    for ended in (True, False):
        due, soon = ([each for each in some if each.ended == ended] for some in (ready, coming))
        messages += _join(due, soon, turned_on, all_in_one=busy)
    return Plan([sorted(groups, key=_gravity) for groups in messages], covered)


def _group(members: Sequence[Trouble], alike: Sequence[Trouble], now: datetime) -> Group | None:
    """Return those that are due or soon will be, unless their cause has had its messages."""
    first = min((each.due_at for each in members if each.due_at), default=None)
    if first is None or first > now + _GATHERING:
        return None
    until = max(first + _GATHERING, now)
    near = [each for each in members if each.due_at and each.due_at <= until]
    hosts, ended = {each.host_id for each in near}, near[0].ended_at is not None
    others = {each.host_id for each in alike if each.announced or not each.ended_at} - hosts
    if ended:
        # That a cause is over on its last host is always worth telling.
        earlier = [each for each in alike if each.ended_at and not each.announced and others]
    else:
        earlier = [each for each in alike if each.announced]
    allowed = 1 if near[0].certain else _UNCERTAIN_MESSAGES
    left = allowed - len(_told_within(earlier, SUMMING_UP, now))
    if left <= 0:
        return None
    return Group(
        sorted(near, key=lambda each: (-each.weight, each.host_id)), len(others), left == 1
    )


def _is_ripe(group: Group, at_work: Set[int], now: datetime) -> bool:
    """What a job has found also waits for the jobs of other hosts, which may find the same."""
    due = [each.due_at for each in group.troubles if each.due_at]
    if group.troubles[0].finding_id and not at_work <= group.hosts:
        due.append(min(due) + _GATHERING)
    return max(due) <= now


def _told_within(troubles: Iterable[Trouble], span: timedelta, now: datetime) -> set[datetime]:
    return {each.told_at for each in troubles if each.told_at and now - span < each.told_at <= now}


def _join(
    due: Sequence[Group], soon: Sequence[Group], turned_on: datetime, *, all_in_one: bool
) -> list[list[Group]]:
    """Join what befalls the same hosts at about one time, such as a reset and a failure."""
    with_news = {
        group.hosts
        for group in [*due, *soon]
        if group.ended or any(each.began_at >= turned_on for each in group.troubles)
    }

    def message_of(group: Group) -> frozenset[int]:
        return group.hosts if group.hosts in with_news else frozenset()

    joined = defaultdict(list)
    for group in [*due, *soon]:
        joined[message_of(group)].append(group)
    if due and (all_in_one or len(joined) > _MOST_AT_ONCE):
        return [[*due, *soon]]
    return [joined[key] for key in dict.fromkeys(map(message_of, due))]


def _gravity(group: Group) -> tuple[int, int]:
    return KINDS.index(group.troubles[0].kind), -len(group.hosts)
