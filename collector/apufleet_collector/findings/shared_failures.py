"""Failures that hosts of one build share, which are the build's fault and not a host's."""

import functools
from collections import Counter, defaultdict
from collections.abc import Mapping
from datetime import datetime
from typing import NamedTuple

from sqlalchemy import Connection, func, select

from apufleet.stacks import build_of
from apufleet_collector.analysis.scorecards import Scorecard
from apufleet_collector.db.database import batches
from apufleet_collector.db.schema import AnyRow, cases, hosts, runtimes, standings
from apufleet_collector.findings import context
from apufleet_collector.findings.peers import RECENT

_FAILING = select(standings.c.digest).where(standings.c.verdict == "fail", standings.c.routine)
_ALIKE = (
    select(hosts.c.name, *standings.c["digest", "runtime", "check_name", "device", "verdict"])
    .add_columns(*standings.c["routine", "job", "fingerprint_id", "scorecard", "variant"])
    .join_from(standings, hosts)
    .join(runtimes, (runtimes.c.host_id == hosts.c.id) & (runtimes.c.name == standings.c.runtime))
    .where(standings.c.digest.in_(_FAILING.correlate(None)))
)


class Failure(NamedTuple):
    host: str
    runtime: str
    check: str
    device: str
    job: str
    build: str
    # Whether each failing case also fails on most other hosts that have run it on this build.
    shared: bool
    variant: str
    # The failing cases, by their keys in `cases`.
    cases: frozenset[int]


class SharedFailure(NamedTuple):
    failure: Failure
    # The ids of the failing cases if the build shares the failure. Otherwise empty.
    shared_cases: tuple[str, ...]


def failures(db: Connection, now: datetime) -> list[Failure]:
    """List the checks that fail now. One that fails under several variants is listed for each."""
    recent = standings.c.checked_at > now - RECENT
    rows = db.execute(_ALIKE.add_columns(recent.label("recent"))).all()
    cards = [Scorecard.unpack(row.scorecard) for row in rows]
    ids = {row.fingerprint_id for row in rows} | {p.fingerprint_id for c in cards for p in c.passes}
    builds = {key: build_of(stack) for key, stack in context.stacks(db, ids).items()}
    groups = defaultdict(list)
    for row, card in zip(rows, cards, strict=True):
        groups[row.digest, builds[row.fingerprint_id]].append((row, card))
    return [
        failure
        for (_, build), group in groups.items()
        for failure in _failures_of_build(group, build, builds)
    ]


def by_host(db: Connection, now: datetime) -> dict[str, list[SharedFailure]]:
    """Return what to tell each host of its failures, so that its health command can weigh them."""
    # An agent's own verdicts leave variants out.
    plain = [each for each in failures(db, now) if not each.variant]
    wanted = set[int]().union(*{each.cases for each in plain if each.shared})
    names = {
        row.id: row.name
        for batch in batches(sorted(wanted))
        for row in db.execute(select(cases.c.id, cases.c.name).where(cases.c.id.in_(batch)))
    }

    @functools.cache
    def named(keys: frozenset[int]) -> tuple[str, ...]:
        return tuple(sorted({names[key] for key in keys if key in names}))

    found = defaultdict(list)
    for each in sorted(plain, key=lambda each: (each.host, each.runtime, each.check, each.device)):
        found[each.host].append(SharedFailure(each, named(each.cases) if each.shared else ()))
    return dict(found)


def revision(db: Connection) -> tuple[object, ...]:
    """Return a value that changes with each result, unless another collector's was later."""
    return tuple(db.execute(select(func.count(), func.max(standings.c.checked_at))).one())


def _failures_of_build(
    group: list[tuple[AnyRow, Scorecard]], build: str, builds: Mapping[int | None, str]
) -> list[Failure]:
    """List the failures of one check on the hosts of one build."""
    recent_cards = [card for row, card in group if row.recent]
    failing = functools.cache(lambda bits: frozenset(Scorecard(troubles={"fail": bits}).failing()))
    fails = Counter[int]()
    for bits, count in Counter(card.troubles.get("fail", b"") for card in recent_cards).items():
        fails.update(dict.fromkeys(failing(bits), count))
    # A stage never passes by name: whoever ran the check and did not fail there has passed it.
    stages = {
        key for card in recent_cards if card.stages for key in card.failing() if card.is_stage(key)
    }

    @functools.cache
    def is_common(case_id: int) -> bool:
        if not build or fails[case_id] < 2:
            return False
        if case_id in stages:
            return fails[case_id] - 1 > len(recent_cards) - fails[case_id]
        passes = (card.last_pass(case_id) for card in recent_cards)
        return fails[case_id] - 1 > sum(builds[p.fingerprint_id] == build for p in passes if p)

    shared = functools.cache(lambda bits: all(map(is_common, failing(bits))))
    return [
        Failure(
            row.name,
            row.runtime,
            row.check_name,
            row.device,
            row.job,
            build,
            shared(card.troubles["fail"]),
            row.variant,
            failing(card.troubles["fail"]),
        )
        for row, card in group
        if row.verdict == "fail" and row.routine
    ]
