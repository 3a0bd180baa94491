"""A message's words: what has happened, on which hosts, what changed and what to do."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from sqlalchemy import Connection, select

from apufleet import stacks
from apufleet.policy.health import name_of
from apufleet.printing import changes, host_names
from apufleet.printing.words import counted
from apufleet.quantities import format_duration, format_quantity
from apufleet.v1 import finding_pb2
from apufleet.v1.finding_pb2 import Finding
from apufleet.v1.health_pb2 import HEALTH_HEALTHY
from apufleet_collector.db.schema import findings, hosts
from apufleet_collector.findings import triage
from apufleet_collector.hosts import stack_changes
from apufleet_collector.notify import plain_text
from apufleet_collector.notify import troubles as kinds
from apufleet_collector.notify.grouping import SUMMING_UP, Group
from apufleet_collector.notify.plain_text import plain
from apufleet_collector.notify.receivers import Message
from apufleet_collector.notify.troubles import MEMORY, Trouble
from apufleet_collector.views import health

# Characters.
_NAMES, _CHECKS, _LINE = 80, 40, 180
_GROUPS_SHOWN = 4
_HOUR = timedelta(hours=1)
# A reset that is told later than this is given with its age.
_LATE = timedelta(minutes=10)
# An older change of stack is not named beside a trouble that has no finding.
_RECENT_CHANGE = timedelta(days=7)
_TONES = dict.fromkeys((kinds.FAULT, kinds.STUCK, kinds.FAILING, kinds.BROKEN), "failure")
_TONES |= dict.fromkeys((kinds.FASTER, kinds.WORKAROUND), "info")
_NOTHING_TO_UNDO = (finding_pb2.FINDING_KIND_IMPROVEMENT, finding_pb2.FINDING_KIND_OUTLIER)


class _Words(NamedTuple):
    # These two follow the hosts.
    begun: str
    ended: str
    advice: str


_RUN_CHECKS = "See why, and run the checks: {status}"
_WORDS = {
    kinds.FAULT: _Words(
        "{is} failing: the GPU has not recovered from a fault",
        "{has} recovered from a GPU fault",
        "Reboot it, then test it: {status}",
    ),
    kinds.STUCK: _Words(
        "{is} failing: a worker is stuck", "no longer {has} a stuck worker", "Reboot it: {status}"
    ),
    kinds.FAILING: _Words(
        "{is} failing {checks}",
        "{is} no longer failing {checks}",
        "Trust no results from there until it passes. Details: {status}",
    ),
    kinds.BROKEN: _Words(
        "{has} a new failure in {checks}", "{has} recovered in {checks}", "See why: {finding}"
    ),
    kinds.RESET: _Words(
        "had a GPU reset", "", "See what led to it, and restart what used the GPU: {events}"
    ),
    kinds.WORKAROUND: _Words(
        "{has} a workaround for a failure", "", "Set it until the fault is mended: {status}"
    ),
    kinds.OFFLINE: _Words(
        "{is} offline", "{is} back online", "Check its power and network, and that its agent runs."
    ),
    kinds.SHARED_NAME: _Words(
        "{has} a second machine under the same name",
        "no longer {has} a second machine under the same name",
        "Give that machine a name of its own, and a join token.",
    ),
    kinds.SLOWER: _Words(
        "{is} slower in {checks}",
        "{is} no longer slower in {checks}",
        "Check its cooling and power profile: {finding}",
    ),
    kinds.BACKEND_GONE: _Words(
        "{has} lost a fused attention back end",
        "{has} a fused attention back end again",
        "See which: {finding}",
    ),
    kinds.UNTESTED: _Words("{is} untested", "{is} no longer untested", _RUN_CHECKS),
    kinds.STALE: _Words("{is} stale", "{is} no longer stale", _RUN_CHECKS),
    kinds.FASTER: _Words(
        "{is} faster in {checks}",
        "{is} no longer faster in {checks}",
        "Nothing. Details: {finding}",
    ),
}


def message(db: Connection, groups: Sequence[Group], page: str, now: datetime) -> Message:
    """Tell the first group in full, and the others in brief."""
    names = dict(db.execute(select(hosts.c.id, hosts.c.name)).all())
    group, further, rest = groups[0], groups[1:_GROUPS_SHOWN], groups[_GROUPS_SHOWN:]
    lead, several = group.troubles[0], len(group.hosts) > 1
    host, finding = names[lead.host_id], _finding(db, lead, now)
    lines = [f"Hosts: {_names(group.hosts, names)}"] if several else []
    if what := _what(lead, finding, now):
        # Under a label, since the start of a line is markup to some services.
        lines.append(f"On {_name(host)}: {what}" if several else f"What: {what}")
    if finding:
        lines += _explanation(finding, group.ended)
    elif not group.ended and lead.kind != kinds.WORKAROUND:
        lines += _last_change(db, lead, now)
    lines += [f"Also: {_in_brief(db, each, names, now)}" for each in further]
    if rest:
        lines.append(f"And {counted(len(rest), 'more cause')} on {_names(_all(rest), names)}")
    if group.ended:
        line, well = _health_now(db, sorted(_all(groups)), now)
        tone = "success" if well else "info"
    else:
        line = f"To do: {_advice(lead, finding, '' if several else host)}"
        tone = _TONES.get(lead.kind, "warning")
    if len(_all(groups)) > 1:
        link = f"{page}/"
    else:
        link = (
            f"{page}/findings/{finding.id}" if finding and not further else f"{page}/hosts/{host}"
        )
    lines += [line, *_outlook(groups, len(names)), link]
    return Message(tone, _headline(group, names), "\n".join(lines))


def _finding(db: Connection, trouble: Trouble, now: datetime) -> Finding | None:
    public_id = db.scalar(select(findings.c.public_id).where(findings.c.id == trouble.finding_id))
    return triage.get(db, public_id, now) if public_id else None


def _headline(group: Group, names: Mapping[int, str]) -> str:
    lead, count = group.troubles[0], len(group.hosts)
    checks = sorted({plain(each.check_name, _CHECKS) for each in group.troubles} - {""})
    words = _WORDS[lead.kind]
    phrase = (words.ended if group.ended else words.begun).format_map(
        {
            "is": "is" if count == 1 else "are",
            "has": "has" if count == 1 else "have",
            "checks": host_names.some(checks or ["a check"], _CHECKS),
        }
    )
    return f"{_name(names[lead.host_id]) if count == 1 else _hosts(count)} {phrase}"


def _in_brief(db: Connection, group: Group, names: Mapping[int, str], now: datetime) -> str:
    text, lead = _headline(group, names), group.troubles[0]
    if len(group.hosts) > 1:
        text += f" ({_names(group.hosts, names, _NAMES // 2)})"
    if lead.kind == kinds.WORKAROUND:
        return f"{text}: {_workaround(lead.detail)}"
    finding = None if group.ended else _finding(db, lead, now)
    if finding and finding.cases[0].change:
        text += f" ({changes.speed(finding.cases[0].change).text})"
    if finding and finding.cause.changes:
        text += f", after {plain(finding.cause.summary, _LINE // 3)}"
    return text


def _what(trouble: Trouble, finding: Finding | None, now: datetime) -> str:
    if trouble.ended_at:
        span = _span(trouble.began_at, trouble.ended_at)
        if not finding or finding.state != finding_pb2.FINDING_STATE_RESOLVED:
            return f"it lasted {span}"
        place = f"{plain(finding.cases[0].case_id, _NAMES)}{_in_runtime(finding)}"
        return f"{place}: {plain(finding.note, _LINE)}, after {span}"
    if trouble.kind == kinds.OFFLINE:
        return f"its agent was last heard from {_span(trouble.began_at, now)} ago"
    if trouble.kind == kinds.RESET and now - trouble.began_at > _LATE:
        return f"{_span(trouble.began_at, now)} ago, {plain(trouble.detail, _LINE)}"
    if trouble.kind == kinds.WORKAROUND:
        return _workaround(trouble.detail)
    if not finding:
        return plain(trouble.detail, _LINE)
    text = f"{plain(finding.summary, _LINE)}{_in_runtime(finding)}"
    if (case := finding.cases[0]).expected:
        figures = (format_quantity(each, case.unit) for each in (case.expected, case.value))
        return f"{text}: {plain(' -> '.join(figures), _NAMES)}"
    return f"{text}: {plain(case.message, _LINE)}" if case.message else text


def _workaround(answer: str) -> str:
    what, *lines = answer.splitlines() or [""]
    return plain(f"{what} {' OR '.join(lines)}", 2 * _LINE)


def _in_runtime(finding: Finding) -> str:
    return f" in runtime {plain(finding.runtime, _CHECKS)}"


def _explanation(finding: Finding, ended: bool) -> Iterator[str]:
    cause = plain(finding.cause.summary, _LINE)
    if ended:
        yield from [f"It began after: {cause}"] if finding.cause.changes else []
        return
    if finding.kind == finding_pb2.FINDING_KIND_OUTLIER:
        yield f"Differs from its peers in: {cause}"
    elif finding.cause.last_good_job_id or finding.cause.changes:
        yield f"Changed: {cause}"
    if finding.attribution.suspect:
        yield f"Evidence {plain(finding.attribution.summary, _LINE)}"
    if finding.workaround:
        yield f"Workaround: {_workaround(finding.workaround)}"


def _last_change(db: Connection, trouble: Trouble, now: datetime) -> Iterator[str]:
    for step in stack_changes.of_host(db, trouble.host_id):
        recent = now - step.time < _RECENT_CHANGE
        # A reset may be reported long after it happened.
        in_time = trouble.kind != kinds.RESET or step.time <= trouble.began_at
        if recent and in_time and step.changes and trouble.runtime in ("", step.runtime):
            what = plain(stacks.describe(step.changes), _LINE)
            yield f"Changed {_span(step.time, now)} ago: {what}"
            return


def _advice(trouble: Trouble, finding: Finding | None, host: str) -> str:
    advice = _WORDS[trouble.kind].advice
    if finding and finding.cause.changes and finding.kind not in _NOTHING_TO_UNDO:
        advice = "Undo that change, and test again. Details: {finding}"
    narrowed = f" --host {_name(host)}" if host else ""
    status = f"apufleet status{narrowed}"
    return advice.format(
        status=status,
        events=f"apufleet events{narrowed}",
        finding=f"apufleet findings show {finding.id}" if finding else status,
    )


def _health_now(db: Connection, host_ids: Sequence[int], now: datetime) -> tuple[str, bool]:
    """Say how hosts stand, since the end of one trouble does not make them well."""
    judged = list(health.of_hosts(db, now, host_ids).values())
    well = all(each.health == HEALTH_HEALTHY for each in judged)
    if len(judged) == 1:
        why = "" if well else f": {plain(judged[0].reasons[0].cause, _LINE)}"
        return f"Now: {name_of(judged[0].health)}{why}", well
    counts = sorted(Counter(each.health for each in judged).items())
    return f"Now: {', '.join(f'{count:,} {name_of(value)}' for value, count in counts)}", well


def _outlook(groups: Sequence[Group], fleet_size: int) -> Iterator[str]:
    """Say what will not be told at once, so that silence is not taken for news."""
    first = groups[0]
    if first.others:
        others = counted(first.others, "other host")
        yield f"It {'still' if first.ended else 'also'} affects {others}."
    begun = [trouble for group in groups if not group.ended for trouble in group.troubles]
    if any(each.kind == kinds.RESET for each in begun):
        yield f"The next reset is told after an update, or {MEMORY / _HOUR:.0f} hours with none."
    if any(each.damping for each in begun):
        yield "It comes and goes, so its end is told only once that has lasted."
    for group in groups:
        may_follow = group.others if group.ended else fleet_size - len(group.hosts) - group.others
        if group.last_for_now and may_follow:
            yield f"Any hosts that follow are summed up within {SUMMING_UP / _HOUR:.0f} hours."
            break


def _all(groups: Sequence[Group]) -> set[int]:
    return {host_id for group in groups for host_id in group.hosts}


def _names(host_ids: Iterable[int], names: Mapping[int, str], room: int = _NAMES) -> str:
    return host_names.some(sorted(_name(names[each]) for each in host_ids), room)


def _name(host: str) -> str:
    return plain_text.name(host if len(host) <= _NAMES else f"{host[: _NAMES - 3]}...")


def _hosts(count: int) -> str:
    return f"{count:,} host{'s' * (count != 1)}"


def _span(start: datetime, end: datetime) -> str:
    return format_duration(max(round((end - start).total_seconds()), 1))
