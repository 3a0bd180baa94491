"""Whether a host's failures are its own, or are shared by the other hosts of their build."""

import functools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

from sqlalchemy import Connection, bindparam, func, select

from apufleet.specs import TORCH
from apufleet.v1.finding_pb2 import SUSPECT_BUILD, Attribution
from apufleet_collector.analysis import causes
from apufleet_collector.analysis.scorecards import Scorecard, Verdicts, both, case_set, has, members
from apufleet_collector.db.schema import AnyRow, runtimes, standings
from apufleet_collector.findings.peers import RECENT

# Runtimes of one name may hold torch on one host and llama.cpp on the next.
_PROVIDES = select(func.nullif(func.min(runtimes.c.provides), "")).where(
    runtimes.c.host_id == standings.c.host_id, runtimes.c.name == standings.c.runtime
)
_CARDS = select(
    *standings.c["host_id", "fingerprint_id", "scorecard"],
    (standings.c.checked_at > bindparam("since", type_=standings.c.checked_at.type)).label(
        "recent"
    ),
    func.coalesce(_PROVIDES.scalar_subquery(), TORCH).label("provides"),
).where(standings.c.digest == bindparam("digest"))

# A host's verdicts on each build that it has lately run.
_History = tuple[Verdicts, ...]


class _Tally(NamedTuple):
    """How many hosts have run a case on a build, and else on others, and how many failed it."""

    same_failed: int = 0
    same_passed: int = 0
    other_failed: int = 0
    other_passed: int = 0

    @property
    def sharing(self) -> tuple[float, int]:
        """A sort key that puts first the case which is most clearly one host's own."""
        return self.same_failed / max(self.same_failed + self.same_passed, 1), -self.same_passed


class FailureEvidence:
    """Attributes failures to build or machine. It reads the fleet once for each check."""

    def __init__(self, db: Connection, now: datetime) -> None:
        self._db, self._since = db, now - RECENT
        self.scorecards = functools.cache(self._scorecards)
        self._histories = functools.cache(self._count_histories)
        self._tally = functools.cache(self._tally_case)
        self._least_shared = functools.cache(self._find_least_shared)

    def is_shared(self, host_id: int, digest: str) -> bool:
        """Whether the build is to blame for each case that a host fails in a row of `standings`."""
        return self.attribute(host_id, {digest: ""}).suspect == SUSPECT_BUILD

    def attribute(self, host_id: int, failing: Mapping[str, str]) -> Attribution:
        """Judge by the case that fewest others share.

        `failing` has keys in `cases`, joined by spaces, by the digest of their row in `standings`.
        With no keys, all of the row's failing cases count.
        """
        tallies = []
        for digest, keys in failing.items():
            if not (own := self.scorecards(digest).get(host_id)):
                continue
            row, card = own
            chosen = {build: both(cases, _parsed(keys)) for build, cases in card.broken.items()}
            history = tuple(card.builds) if row.recent else ()
            tallies += [
                self._least_shared(digest, row.provides, build, cases, card.stages, history)
                for build, cases in (chosen if any(chosen.values()) else card.broken).items()
                if cases
            ]
        return _attribution(min(tallies, key=lambda each: each.sharing, default=_Tally()))

    def _scorecards(self, digest: str) -> dict[int, tuple[AnyRow, Scorecard]]:
        rows = self._db.execute(_CARDS, {"digest": digest, "since": self._since}).all()
        return {row.host_id: (row, Scorecard.unpack(row.scorecard)) for row in rows}

    def _count_histories(self, digest: str, provides: str) -> Counter[_History]:
        cards = self.scorecards(digest).values()
        alike = (card for row, card in cards if row.recent and row.provides == provides)
        return Counter(tuple(card.builds) for card in alike)

    def _tally_case(
        self, digest: str, provides: str, build: str, case_id: int, is_stage: bool
    ) -> _Tally:
        return _count(self._histories(digest, provides).items(), build, case_id, is_stage)

    def _find_least_shared(
        self, digest: str, provides: str, build: str, cases: bytes, stages: bytes, own: _History
    ) -> _Tally:
        def others(case_id: int) -> _Tally:
            asked = (build, case_id, has(stages, case_id))
            fleet, itself = self._tally(digest, provides, *asked), _count([(own, 1)], *asked)
            return _Tally(*(a - b for a, b in zip(fleet, itself, strict=True)))

        return min(map(others, members(cases)), key=lambda each: each.sharing)


def _count(
    histories: Iterable[tuple[Sequence[Verdicts], int]], build: str, case_id: int, is_stage: bool
) -> _Tally:
    counts = [0, 0, 0, 0]
    for history, hosts in histories:
        place = None
        for each in history:
            failed = has(each.failed, case_id)
            # A stage never passes by name: whoever ran a case has got past it.
            if failed or (each.passed if is_stage else has(each.passed, case_id)):
                place = 2 * (each.build != build) + (not failed)
                if each.build == build:
                    break
        if place is not None:
            counts[place] += hosts
    return _Tally(*counts)


@functools.lru_cache(maxsize=64)
def _parsed(keys: str) -> bytes:
    return case_set(map(int, keys.split()))


@functools.lru_cache(maxsize=256)
def _attribution(tally: _Tally) -> Attribution:
    kinds = ((True, True), (True, False), (False, True), (False, False))
    groups = [causes.Peers(*kind, hosts) for kind, hosts in zip(kinds, tally, strict=True)]
    return causes.attribute(groups, "on the same build", of_speed=False)
