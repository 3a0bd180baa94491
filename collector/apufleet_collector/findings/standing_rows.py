"""One row of `standings`: a check's standing on a host, with its scorecard, read and written."""

import functools
import json
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Self

from sqlalchemy import Connection, insert

from apufleet import case_fields, case_ids
from apufleet.policy import standings as rules
from apufleet.policy.check_runs import CheckRun, Place
from apufleet.policy.standings import Key
from apufleet.v1 import standing_pb2 as states
from apufleet.v1.result_pb2 import CASE_ROLE_FIRST_USE, CaseResult
from apufleet.v1.standing_pb2 import Cases, Standing
from apufleet_collector.analysis.scorecards import Scorecard, case_set
from apufleet_collector.db import bulk, interning
from apufleet_collector.db.schema import AnyRow, standings
from apufleet_collector.findings.attempt_runs import AttemptRuns
from apufleet_collector.jobs import results

_WORKED = (states.CASE_STATE_PASSED, states.CASE_STATE_WARNED)


@functools.lru_cache(maxsize=256)
def digest_of(place: Place) -> str:
    return interning.digest(json.dumps(place).encode())


def unpack(row: AnyRow) -> Standing:
    if row.standing is None:
        return Standing(
            runtime=row.runtime, check=row.check_name, device=row.device, variant=row.variant
        )
    return Standing.FromString(zlib.decompress(row.standing))


def broken(standing: Standing) -> dict[Key, Cases]:
    """Return the cases that stand failed, or find torch gone or no GPU, each with its group."""
    found: dict[Key, Cases] = {}
    for group in standing.troubles:
        if group.state == states.CASE_STATE_FAILED:
            found |= {(group.device, case_id): group for case_id in group.ids}
        elif group.state == states.CASE_STATE_ERROR:
            found |= {(group.device, each): group for each in group.ids if _is_first_use(each)}
    return found


@dataclass
class StandingRow:
    host_id: int
    place: Place
    standing: Standing
    card: Scorecard
    routine: bool = False
    attempt_id: int = 0
    fingerprint_id: int | None = None
    # None until it is first written.
    revision: int | None = None

    @classmethod
    def of(cls, row: AnyRow) -> Self:
        place = Place(row.runtime, row.check_name, row.device, row.variant)
        return cls(
            row.host_id,
            place,
            unpack(row),
            Scorecard.unpack(row.scorecard),
            row.routine,
            row.attempt_id or 0,
            row.fingerprint_id,
            row.revision,
        )

    @classmethod
    def new(cls, host_id: int, place: Place) -> Self:
        return cls(host_id, place, Standing(**place._asdict()), Scorecard())

    def keys(self, db: Connection, cases: Iterable[Key]) -> dict[Key, int]:
        """Return these cases' keys in `cases`, which are their bits in the scorecard."""
        check, variant, wanted = self.place.check, self.place.variant, list(cases)
        if not wanted:
            return {}
        named = [(check, case_id, device, variant) for device, case_id in wanted]
        return dict(zip(wanted, results.case_keys(db, named), strict=True))

    def add(self, db: Connection, shown: AttemptRuns, run: CheckRun) -> None:
        """Count one more run."""
        fared = {(case.device, case.id): rules.state_of(case) for case in run.cases}
        before, card = broken(self.standing), self.card
        keys = self.keys(db, fared.keys() | before.keys())
        self.standing = rules.after(self.standing, run, lambda key: bool(card.last_pass(keys[key])))
        now = broken(self.standing)
        worked = {key for key, state in fared.items() if state in _WORKED} - now.keys()
        worked = {key for key in worked if not case_ids.is_stage(key[1])}
        failed = {key for key, state in fared.items() if state == states.CASE_STATE_FAILED}
        wrong = {key for key, state in fared.items() if state in rules.WRONG}
        wrong |= {key for key in fared.keys() & now.keys() if now[key].run == run.run}
        # A stage or a doctor's rule passes by having no result.
        ended = before.keys() - now.keys()
        passed, failed_bits, wrong_bits, ended_bits = (
            case_set(map(keys.__getitem__, each)) for each in (worked, failed, wrong, ended)
        )
        card.note_passes(shown.attempt_id, shown.ref.fingerprint_id, passed, failed_bits)
        card.note_build(run.run.build, ended_bits, b"")
        card.note_build(run.run.build, passed, wrong_bits)
        self.routine |= shown.scheduled or not self.place.variant
        self.attempt_id = max(self.attempt_id, shown.attempt_id)
        self.fingerprint_id = shown.ref.fingerprint_id or self.fingerprint_id

    def columns(self, db: Connection) -> dict[str, Any]:
        now, card = broken(self.standing), self.card
        keys = self.keys(db, now)
        card.broken = {
            build: case_set(keys[key] for key, group in now.items() if group.run.build == build)
            for build in {group.run.build for group in self.standing.troubles}
        }
        card.broken = {build: cases for build, cases in card.broken.items() if cases}
        card.stages = case_set(keys[key] for key in now if case_ids.is_stage(key[1]))
        card.unusable = case_set(keys[key] for key in now if now[key].state not in rules.WRONG)
        return {
            "host_id": self.host_id,
            "digest": digest_of(self.place),
            "routine": self.routine,
            "verdict": rules.verdict(self.standing),
            "job": rules.evidence(self.standing).job_id,
            "fingerprint_id": self.fingerprint_id,
            "checked_at": datetime.fromtimestamp(rules.last_tested(self.standing), UTC),
            "scorecard": card.pack(),
            "standing": zlib.compress(self.standing.SerializeToString()),
            "attempt_id": self.attempt_id,
            "revision": (self.revision or 0) + 1,
        }


def write(db: Connection, rows: Sequence[StandingRow]) -> None:
    """Store rows of locked hosts."""
    changed = [row.columns(db) for row in rows if row.revision is not None]
    bulk.update(db, standings, ("host_id", "digest"), changed)
    names = ("runtime", "check_name", "device", "variant")
    new = [
        row.columns(db) | dict(zip(names, row.place, strict=True))
        for row in rows
        if row.revision is None
    ]
    if new:
        db.execute(insert(standings), new)


def _is_first_use(case_id: str) -> bool:
    role = case_fields.of(CaseResult(id=case_id)).role
    return role == CASE_ROLE_FIRST_USE and case_ids.is_stage(case_id)
