"""How each case of one check has fared on one host, in a few hundred bytes.

A set of cases is an integer with a bit for each row of `cases`. With it, a failure finds its last
good run, and other hosts' verdicts on it, without an index over every result ever stored.
"""

import functools
import operator
import zlib
from collections.abc import Iterable
from typing import NamedTuple, Self

import msgspec

# Enough to outlast a rollout, its undoing and another try.
_BUILDS_KEPT = 4


class Passes(msgspec.Struct, array_like=True):
    """The cases whose latest pass was in one attempt, and that have not failed since."""

    attempt_id: int
    fingerprint_id: int | None
    cases: bytes


class Verdicts(NamedTuple):
    """The cases that passed, and those that failed, when they last ran on one build."""

    build: str
    passed: bytes
    failed: bytes


class Scorecard(msgspec.Struct, omit_defaults=True):
    # Oldest first, as are the builds.
    passes: list[Passes] = []
    builds: list[Verdicts] = []
    # The cases that stand failed, or find the stack unusable, by the build on which they did.
    broken: dict[str, bytes] = {}
    # Which of those are stages.
    stages: bytes = b""
    # Which of the stages find the stack unusable, and so have not failed.
    unusable: bytes = b""
    # By "DEVICE NAME": the last attempt in which a fused attention back end worked.
    backends: dict[str, int] = {}
    # The back ends that have stopped working.
    lost_backends: set[str] = set()
    # From the first release, until it is migrated: the cases of each verdict.
    troubles: dict[str, bytes] = {}

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        return msgspec.msgpack.decode(zlib.decompress(packed), type=cls)

    def pack(self) -> bytes:
        return zlib.compress(msgspec.msgpack.encode(self), 1)

    def last_pass(self, case_id: int) -> Passes | None:
        return next((each for each in self.passes if has(each.cases, case_id)), None)

    def fails_only(self, among: Iterable[bytes]) -> bool:
        """Whether each case that stands failed is in one of these sets, and there are any."""
        broken, known = (
            functools.reduce(operator.or_, map(bits, each), 0)
            for each in (self.broken.values(), among)
        )
        return bool(known) and not broken & ~bits(self.unusable) & ~known

    def note_passes(
        self, attempt_id: int, fingerprint_id: int | None, passed: bytes, failed: bytes
    ) -> None:
        self.passes = [
            Passes(each.attempt_id, each.fingerprint_id, _bytes(left))
            for each in self.passes
            if (left := bits(each.cases) & ~bits(passed) & ~bits(failed))
        ]
        if passed:
            self.passes.append(Passes(attempt_id, fingerprint_id, passed))

    def note_build(self, build: str, passed: bytes, failed: bytes) -> None:
        if not (build and (passed or failed)):
            return
        old = next((each for each in self.builds if each.build == build), Verdicts(build, b"", b""))
        new = Verdicts(
            build,
            _bytes((bits(old.passed) | bits(passed)) & ~bits(failed)),
            _bytes(bits(old.failed) & ~bits(passed) | bits(failed)),
        )
        self.builds = [*(each for each in self.builds if each is not old), new][-_BUILDS_KEPT:]


def case_set(case_ids: Iterable[int]) -> bytes:
    return _bytes(sum(1 << case_id for case_id in set(case_ids)))


def members(cases: bytes) -> list[int]:
    return [case_id for case_id, bit in enumerate(f"{bits(cases):b}"[::-1]) if bit == "1"]


def has(cases: bytes, case_id: int) -> bool:
    return case_id >> 3 < len(cases) and bool(cases[case_id >> 3] >> (case_id & 7) & 1)


def both(some: bytes, others: bytes) -> bytes:
    return _bytes(bits(some) & bits(others))


def bits(cases: bytes) -> int:
    return int.from_bytes(cases, "little")


def _bytes(cases: int) -> bytes:
    return cases.to_bytes((cases.bit_length() + 7) // 8, "little")
