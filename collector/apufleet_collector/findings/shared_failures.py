"""Whether a host's failures are its own, or are shared by the other hosts of their build."""

import functools
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

from sqlalchemy import Connection, bindparam, func, select

from apufleet.specs import TORCH
from apufleet.v1.finding_pb2 import SUSPECT_BUILD, Attribution
from apufleet_collector.analysis import causes
from apufleet_collector.analysis.scorecards import Scorecard, Verdicts, bits, both
from apufleet_collector.db import cache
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
        self._tallies = functools.cache(self._count_hosts)
        self._ranked = functools.cache(self._rank)
        self._least_shared = functools.cache(self._find_least_shared)

    @classmethod
    def of(cls, db: Connection, now: datetime) -> "FailureEvidence":
        """Return one that all the views of a snapshot share."""
        return cache.for_snapshot(db, ("failures", now), lambda: cls(db, now))

    def is_shared(self, host_id: int, digest: str) -> bool:
        """Whether the build is to blame for each case that a host fails in a row of `standings`."""
        return self.attribute(host_id, {digest: b""}).suspect == SUSPECT_BUILD

    def attribute(self, host_id: int, failing: Mapping[str, bytes]) -> Attribution:
        """Judge by the case that fewest others share.

        `failing` has sets of cases, by the digest of their row in `standings`. With an empty one,
        all of the row's failing cases count.
        """
        tallies = []
        for digest, wanted in failing.items():
            if not (own := self.scorecards(digest).get(host_id)):
                continue
            row, card = own
            chosen = {build: both(cases, wanted) for build, cases in card.broken.items()}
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

    def _count_hosts(self, digest: str, provides: str, build: str) -> dict[_Tally, int]:
        """Return the cases that are broken on this build somewhere, by their tally."""
        cards = self.scorecards(digest).values()
        broken = stages = 0
        for _, card in cards:
            broken, stages = broken | bits(card.broken.get(build, b"")), stages | bits(card.stages)
        counts = [_Counts() for _ in _Tally._fields]
        for row, card in cards:
            if row.recent and row.provides == provides:
                for count, cases in zip(counts, _places(card.builds, build, stages), strict=True):
                    count.add(cases & broken)
        groups: dict[tuple[int, ...], int] = {(): broken}
        for count in counts:
            groups = {
                (*tally, hosts): alike
                for tally, cases in groups.items()
                for hosts, alike in count.split(cases).items()
            }
        return {_Tally(*tally): cases for tally, cases in groups.items()}

    def _rank(
        self, digest: str, provides: str, build: str, own_place: int | None
    ) -> list[tuple[_Tally, int]]:
        """List those without one host, which counted at that place, the least shared first."""
        others = [
            (_Tally(*(n - (place == own_place) for place, n in enumerate(tally))), cases)
            for tally, cases in self._tallies(digest, provides, build).items()
        ]
        return sorted(others, key=lambda each: (each[0].sharing, each[1] & -each[1]))

    def _find_least_shared(
        self, digest: str, provides: str, build: str, cases: bytes, stages: bytes, own: _History
    ) -> _Tally:
        left, found = bits(cases), []
        by_place: list[tuple[int | None, int]] = [*enumerate(_places(own, build, bits(stages)))]
        for place, there in [*by_place, (None, left)]:
            if wanted := left & there:
                ranked = self._ranked(digest, provides, build, place)
                found.append(next(tally for tally, alike in ranked if alike & wanted))
            left &= ~there
        return min(found, key=lambda each: each.sharing)


class _Counts:
    """A count for each case, kept as a set of cases for each binary digit of the counts.

    So a host is added in a few operations, however many cases it fails.
    """

    def __init__(self) -> None:
        self._digits: list[int] = []

    def add(self, cases: int) -> None:
        for index, digit in enumerate(self._digits):
            if not cases:
                return
            self._digits[index], cases = digit ^ cases, digit & cases
        if cases:
            self._digits.append(cases)

    def split(self, cases: int) -> dict[int, int]:
        """Return these cases by their count."""
        groups = {0: cases}
        for index, digit in enumerate(self._digits):
            groups = {
                count: part
                for low, alike in groups.items()
                for count, part in ((low, alike & ~digit), (low + (1 << index), alike & digit))
                if part
            }
        return groups


def _places(history: Sequence[Verdicts], build: str, stages: int) -> tuple[int, int, int, int]:
    """Return the cases in which a host adds to each field of a tally."""
    same, other = (0, 0), (0, 0)
    for each in history:
        failed, passed = bits(each.failed), bits(each.passed)
        # A stage never passes by name: whoever ran a case has got past it.
        passed = (passed | stages if passed else 0) & ~failed
        if each.build == build:
            same = failed, passed
        else:
            other = other[0] & ~passed | failed, other[1] & ~failed | passed
    untold = ~(same[0] | same[1])
    return *same, other[0] & untold, other[1] & untold


@functools.lru_cache(maxsize=256)
def _attribution(tally: _Tally) -> Attribution:
    kinds = ((True, True), (True, False), (False, True), (False, False))
    groups = [causes.Peers(*kind, hosts) for kind, hosts in zip(kinds, tally, strict=True)]
    return causes.attribute(groups, "on the same build", of_speed=False)
