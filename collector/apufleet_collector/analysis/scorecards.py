"""The latest verdict of each case of one check on one host, in a few hundred bytes.

A set of cases is an integer with a bit for each row of `cases`. With it, a failure finds its last
good run, and other hosts' verdicts on it, without an index over every result ever stored.
"""

import zlib
from collections.abc import Iterable
from typing import Self

import msgspec

from apufleet.verdicts import WORST_FIRST, verdict_name

# The verdicts that a scorecard keeps by case, the worst first.
_TROUBLES = [name for name in map(verdict_name, WORST_FIRST) if name not in ("pass", "skip")]


class Passes(msgspec.Struct, array_like=True):
    """The cases whose latest pass was in one attempt, and that have not failed since."""

    attempt_id: int
    fingerprint_id: int | None
    cases: bytes


class Scorecard(msgspec.Struct):
    # Oldest first.
    passes: list[Passes] = []
    # By verdict: the cases whose latest one it is, other than a pass or a skip.
    troubles: dict[str, bytes] = {}
    # Which of those cases are stages.
    stages: bytes = b""
    # By "DEVICE NAME": the last attempt in which a fused attention back end worked.
    backends: dict[str, int] = {}
    # The back ends that have stopped working.
    lost_backends: set[str] = set()

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        return msgspec.msgpack.decode(zlib.decompress(packed), type=cls)

    def pack(self) -> bytes:
        return zlib.compress(msgspec.msgpack.encode(self), 1)

    def last_pass(self, case_id: int) -> Passes | None:
        return next((each for each in self.passes if _has(each.cases, case_id)), None)

    def fails(self, case_id: int) -> bool:
        """Whether the case's latest verdict is a failure or, for a stage, an error."""
        stage = _has(self.stages, case_id) and _has(self.troubles.get("error", b""), case_id)
        return stage or _has(self.troubles.get("fail", b""), case_id)

    def failing(self) -> list[int]:
        cases = _int(self.troubles.get("fail", b""))
        return [case_id for case_id, bit in enumerate(f"{cases:b}"[::-1]) if bit == "1"]

    def is_stage(self, case_id: int) -> bool:
        return _has(self.stages, case_id)

    @property
    def verdict(self) -> str:
        worst = (verdict for verdict in _TROUBLES if verdict in self.troubles)
        return next(worst, "pass" if self.passes else "skip")

    def record(
        self,
        attempt_id: int,
        fingerprint_id: int | None,
        verdicts: dict[int, str],
        worked: Iterable[int],
        stages: Iterable[int],
    ) -> None:
        """Take in one attempt's verdicts, by case. Cases in `worked` passed, or only advised."""
        passed = _set(worked)
        sets = {
            wanted: _set(case for case, verdict in verdicts.items() if verdict == wanted)
            for wanted in _TROUBLES
        }
        self.passes = [
            Passes(each.attempt_id, each.fingerprint_id, _bytes(left))
            for each in self.passes
            if (left := _int(each.cases) & ~passed & ~sets["fail"])
        ]
        if passed:
            self.passes.append(Passes(attempt_id, fingerprint_id, _bytes(passed)))
        replaced = _set(verdicts) | _int(self.stages)
        self.troubles = {
            verdict: _bytes(cases)
            for verdict, new in sets.items()
            if (cases := _int(self.troubles.get(verdict, b"")) & ~replaced | new)
        }
        self.stages = _bytes(_set(stages))

    def keep_troubles_of(self, case_ids: Iterable[int]) -> None:
        """Forget the bad verdicts of all other cases, which a whole run has shown to be gone."""
        kept = _set(case_ids)
        left = {verdict: _int(cases) & kept for verdict, cases in self.troubles.items()}
        self.troubles = {verdict: _bytes(cases) for verdict, cases in left.items() if cases}


def _set(case_ids: Iterable[int]) -> int:
    return sum(1 << case_id for case_id in set(case_ids))


def _has(cases: bytes, case_id: int) -> bool:
    return case_id >> 3 < len(cases) and bool(cases[case_id >> 3] >> (case_id & 7) & 1)


def _int(cases: bytes) -> int:
    return int.from_bytes(cases, "little")


def _bytes(cases: int) -> bytes:
    return cases.to_bytes((cases.bit_length() + 7) // 8, "little")
