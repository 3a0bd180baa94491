"""The verdicts in a `standing.json` from 0.1.0, as standings.

They do not say which cases ran, so none makes a host healthy. The collector's record does that.
"""

import msgspec

from apufleet.v1 import standing_pb2
from apufleet.v1.standing_pb2 import Run, Standing

_STATES = {
    "fail": standing_pb2.CASE_STATE_FAILED,
    "warn": standing_pb2.CASE_STATE_WARNED,
    "error": standing_pb2.CASE_STATE_ERROR,
    "quarantined": standing_pb2.CASE_STATE_QUARANTINED,
}


class _Check(msgspec.Struct):
    check: str
    runtime: str
    device: str
    verdict: str
    time: float
    job_id: str
    # Cases are named "DEVICE ID" in these two, and by id alone in `excused`.
    troubles: dict[str, str] = {}
    quarantined: list[str] = []
    excused: set[str] = set()
    build: str = ""


class _File(msgspec.Struct):
    checks: list[_Check] = []


def standings(content: bytes) -> list[Standing]:
    return [_standing(each) for each in msgspec.json.decode(content, type=_File).checks]


def _standing(old: _Check) -> Standing:
    run = Run(job_id=old.job_id, time=old.time, build=old.build)
    found = Standing(runtime=old.runtime, check=old.check, device=old.device, latest=run)
    if old.verdict in ("pass", "warn", "fail"):
        found.tested.CopyFrom(run)
    cases = [*old.troubles.items(), *((key, "quarantined") for key in old.quarantined)]
    if old.verdict in ("fail", "error") and old.verdict not in old.troubles.values():
        cases.append((f"{old.device} {old.check}/start", old.verdict))
    for key, word in cases:
        device, _, case_id = key.partition(" ")
        state = _STATES.get(word, standing_pb2.CASE_STATE_ERROR)
        found.troubles.add(state=state, ids=[case_id], device=device or old.device, run=run)
    if failing := {key.partition(" ")[2] for key, word in cases if word == "fail"}:
        found.shared = failing <= old.excused
    return found
