"""A report's timings: the series that each belongs to, and what it does to that series."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

from sqlalchemy import Connection, bindparam, insert, select, update

from apufleet.v1 import result_pb2
from apufleet.v1.result_pb2 import CaseResult
from apufleet_collector.analysis import baselines, outliers
from apufleet_collector.analysis.baselines import Judgement, Track
from apufleet_collector.analysis.onsets import Onset
from apufleet_collector.db import bulk, interning
from apufleet_collector.db.columns import BETTER
from apufleet_collector.db.database import batches, insert_missing
from apufleet_collector.db.schema import attempts, case_rows, jobs, reruns, series, workloads
from apufleet_collector.findings import context, peers, time_series
from apufleet_collector.findings.context import ReportContext, RunRef
from apufleet_collector.findings.reruns import learns_baselines
from apufleet_collector.findings.updates import Detection, FindingUpdates

# The conditions under which a timing counts, and the host state that each stands for.
_COUNTING = {result_pb2.CONDITIONS_CLEAN: "idle", result_pb2.CONDITIONS_RESIDENT: "resident"}
_VERIFIED = (result_pb2.VERDICT_PASS, result_pb2.VERDICT_WARN)
# Far beyond any real figure, and near enough that the ratio of any two is finite.
_RANGE = (1e-30, 1e30)
ENDINGS = {"recovered": "back at the baseline", "adopted": "it lasted, and is the new baseline"}
_WORKLOAD_COLUMNS = workloads.c.keys()[2:]
_LATEST_RUNS = (
    select(jobs.c.public_id, *attempts.c["fingerprint_id", "ended_at"], case_rows.c.telemetry)
    .select_from(case_rows.join(attempts).join(jobs))
    .where(case_rows.c.series_id == bindparam("series"))
    .where(case_rows.c.conditions.in_(("clean", "resident")))
    .order_by(case_rows.c.attempt_id.desc())
    .limit(bindparam("runs"))
)


class _Series(NamedTuple):
    """A row of `series`. A field costs a tenth as much to read here as in SQLAlchemy's row."""

    id: int
    host_id: int
    workload_id: int
    status: baselines.Status
    runs: int
    baseline: float | None
    usual: bytes
    changed: bytes
    accepted_level: float | None
    first_fingerprint_id: int | None


_OWN = select(*series.c[_Series._fields]).where(
    series.c.host_id.in_(bindparam("hosts", expanding=True)),
    series.c.workload_id.in_(bindparam("workloads", expanding=True)),
)


class Timing(NamedTuple):
    case: CaseResult
    row: _Series

    @property
    def higher(self) -> bool:
        return self.case.measurements[0].better == result_pb2.BETTER_HIGHER


def assign(
    db: Connection, reports: Sequence[tuple[ReportContext, Sequence[CaseResult]]]
) -> list[dict[int, Timing]]:
    """Return each report's timings by position, with their series. Missing series are created."""
    timed = [
        (run, {position: case for position, case in enumerate(results) if _is_timing(case)})
        for run, results in reports
    ]
    names = [_workload(run, case) for run, cases in timed for case in cases.values()]
    ids = iter(interning.row_ids(db, workloads, _WORKLOAD_COLUMNS, names))
    keys = [[(run.host_id, key) for key in islice(ids, len(cases))] for run, cases in timed]
    wanted = {key for own in keys for key in own}
    rows = _series(db, wanted)
    if missing := sorted(wanted - rows.keys()):
        first = {"updated_at": reports[0][0].ref.time, **time_series.track_columns(Track())}
        db.execute(insert(series), [first | {"host_id": h, "workload_id": w} for h, w in missing])
        rows |= _series(db, set(missing))
    return [
        {at: Timing(cases[at], rows[key]) for at, key in zip(cases, own, strict=True)}
        for (_, cases), own in zip(timed, keys, strict=True)
    ]


def judge(
    db: Connection, reports: Iterable[tuple[ReportContext, Mapping[int, Timing], FindingUpdates]]
) -> None:
    """Update series, findings and reruns. Store the results first, since a finding reads them."""
    changes: list[dict[str, Any]] = []
    doubts: set[tuple[int, int]] = set()

    def flush() -> None:
        bulk.update(db, series, ("id",), changes)
        changes.clear()

    for run, timings, updates in reports:
        counting = {t.row.id: t for t in timings.values() if t.case.conditions in _COUNTING}
        spoilt = (t for t in timings.values() if t.row.id not in counting)
        young = any(t.row.status == "learning" for t in timings.values())
        unsettled = {"suspected", *["learning"] * (young and learns_baselines(db, run.job_id))}
        doubts.update(
            (t.row.id, run.host_id)
            for t in spoilt
            if t.row.status in unsettled and _wants_another_try(db, t)
        )
        if not counting:
            continue
        _end_abandoned(db, run, counting.keys(), updates)
        judged = [(timing, _judgement(timing)) for timing in counting.values()]
        levels = {t.row.workload_id: j.track.level for t, j in judged}
        # The hosts before this one are among its peers.
        survey = peers.survey(db, run, levels, before_reading=flush)
        doubts.update(survey.suspects)
        for timing, judgement in judged:
            row, track = timing.row, judgement.track
            _follow_own(db, run, timing, judgement, updates)
            norm = survey.norms.get(row.workload_id)
            if norm is None and run.ref.fingerprint_id:
                updates.recover(updates.following(peer_subject(row.id)), "it no longer has peers")
            odd = norm is not None and _follow_peers(db, run, timing, track, norm, updates)
            if judgement.wants_rerun or odd or track.status in unsettled:
                doubts.add((row.id, run.host_id))
            began = not row.runs or judgement.ending == "adopted"
            first_stack = run.ref.fingerprint_id if began else row.first_fingerprint_id
            changes.append(
                {
                    "id": row.id,
                    **time_series.track_columns(track),
                    "peer_level": norm and norm.level,
                    "first_fingerprint_id": first_stack,
                    "fingerprint_id": run.ref.fingerprint_id,
                    "job_id": run.job_id,
                    "updated_at": run.ref.time,
                }
            )
    flush()
    if doubts:
        wanted = [{"series_id": key, "host_id": host_id} for key, host_id in sorted(doubts)]
        db.execute(insert_missing(db, reruns), wanted)


def own_subject(series_id: int) -> str:
    return f"series {series_id}"


def peer_subject(series_id: int) -> str:
    return f"peers {series_id}"


def _wants_another_try(db: Connection, timing: Timing) -> bool:
    """Whether contention, which has spoilt this run, has not done so every time of late."""
    query = select(case_rows.c.conditions).where(case_rows.c.series_id == timing.row.id)
    latest = query.order_by(case_rows.c.attempt_id.desc()).limit(baselines.CONFIRMING_RUNS)
    return any(conditions in ("clean", "resident") for conditions in db.scalars(latest))


def _end_abandoned(
    db: Connection, run: ReportContext, measured: Collection[int], updates: FindingUpdates
) -> None:
    """End findings on series that are no longer run, as with old parameters, and cannot recover."""
    followed = (subject.split(maxsplit=1) for subject in updates.followed)
    others = {int(key) for kind, key in followed if kind in ("series", "peers")} - set(measured)
    old = select(series.c.id).where(series.c.updated_at < run.ref.time - peers.RECENT)
    for batch in batches(list(others)):
        for key in db.scalars(old.where(series.c.id.in_(batch))).all():
            rows = updates.following(own_subject(key)) + updates.following(peer_subject(key))
            updates.recover(rows, f"it has not been run in this way for {peers.RECENT.days} days")
            # If it is run again, it starts afresh.
            db.execute(update(series).where(series.c.id == key), time_series.track_columns(Track()))


def _is_timing(case: CaseResult) -> bool:
    if not case.definition or case.verdict not in _VERIFIED or not case.measurements:
        return False
    main = case.measurements[0]
    return bool(BETTER.word(main.better)) and _RANGE[0] < main.value < _RANGE[1]


def _workload(run: ReportContext, case: CaseResult) -> tuple[str | None, ...]:
    main = case.measurements[0]
    state = _COUNTING.get(case.conditions) or (
        "resident" if run.host_state == "resident" else "idle"
    )
    place = (case.check, case.id, case.device, run.variant(case), run.spec.runtime)
    return (*place, case.definition, state, main.name, main.unit, BETTER.word(main.better))


def _series(db: Connection, keys: set[tuple[int, int]]) -> dict[tuple[int, int], _Series]:
    """Read these series, and perhaps some others, by host and workload."""
    hosts = list({host_id for host_id, _ in keys})
    return {
        (row.host_id, row.workload_id): row
        for batch in batches(list({workload_id for _, workload_id in keys}))
        for row in map(_Series._make, db.execute(_OWN, {"hosts": hosts, "workloads": batch}).all())
    }


def _judgement(timing: Timing) -> Judgement:
    speed = baselines.speed(timing.case.measurements[0].value, timing.higher)
    return baselines.judge(time_series.load_track(timing.row), speed)


def _follow_own(
    db: Connection,
    run: ReportContext,
    timing: Timing,
    judgement: Judgement,
    updates: FindingUpdates,
) -> None:
    track, subject = judgement.track, own_subject(timing.row.id)
    for row in updates.following(subject):
        expected = baselines.speed(row.expected, timing.higher)
        # While a recovery awaits its reruns, the finding keeps its last figures.
        gain = track.level - expected
        if (gain if timing.row.status == "faster" else -gain) > baselines.MINIMUM_EFFECT / 2:
            updates.update(row, **_figures(timing, track.level, expected))
        if judgement.ending:
            updates.recover([row], ENDINGS[judgement.ending])
        elif _is_back_at(track, expected):
            updates.recover([row], "back at the level before it")
    if not judgement.change or not judgement.onset or judgement.left is None:
        return
    good, bad = _boundary(db, timing.row.id, judgement.onset)
    columns = _columns(run, timing, subject, track.level, judgement.left)
    updates.add(Detection(judgement.change, timing.case.device, good, bad, columns))


def _is_back_at(track: Track, level: float) -> bool:
    """Whether a second fall, from this level, is over while the first goes on."""
    second = track.baseline is not None and track.baseline - level > baselines.MINIMUM_EFFECT / 2
    return second and min(track.latest) > level - baselines.minimum_effect(track.usual) / 2


def _follow_peers(
    db: Connection,
    run: ReportContext,
    timing: Timing,
    track: Track,
    norm: outliers.Norm,
    updates: FindingUpdates,
) -> bool:
    """Open, update or end the outlier finding. Returns whether a rerun would settle a doubt."""
    row, subject = timing.row, peer_subject(timing.row.id)
    verdict = outliers.judge(track.latest, norm, row.accepted_level)
    if followed := updates.following(subject):
        updates.update(followed[0], **_figures(timing, track.level, norm.level))
        if verdict == "normal":
            updates.recover(followed, "back among its peers")
        return False
    # A finding against the host's own history says the same, and says since when.
    if track.status == "slower":
        return False
    if verdict == "outlier":
        columns = _columns(run, timing, subject, track.level, norm.level)
        bad = _latest_runs(db, row.id, baselines.CONFIRMING_RUNS)[0]
        bad = bad._replace(fingerprint_id=run.ref.fingerprint_id)
        usual = peers.usual_stack(db, run, row.workload_id)
        updates.add(Detection("outlier", timing.case.device, None, bad, columns, usual))
    return verdict == "suspected"


def _figures(timing: Timing, level: float, expected: float) -> dict[str, float]:
    return {
        "value": baselines.value_of(level, timing.higher),
        "change": math.expm1(level - expected),
    }


def _columns(
    run: ReportContext, timing: Timing, subject: str, level: float, expected: float
) -> dict[str, Any]:
    return {
        "subject": subject,
        "name": timing.case.id,
        "variant": run.variant(timing.case),
        "workload_id": timing.row.workload_id,
        "expected": baselines.value_of(expected, timing.higher),
        "unit": timing.case.measurements[0].unit,
        **_figures(timing, level, expected),
    }


def _boundary(db: Connection, series_id: int, onset: Onset) -> tuple[RunRef | None, RunRef]:
    """Return the last good run and the first bad one."""
    refs = _latest_runs(db, series_id, max(onset.spans) + 1)
    pairs = [(refs[-span - 1], refs[-span]) for span in onset.spans if span < len(refs)]
    if not pairs:
        return None, refs[0]
    if onset.gradual:
        # A drift has no first bad run, so all that changed along the way is a candidate.
        return refs[0], refs[-1]._replace(time=refs[1].time)
    # Noise can move the best guess a run or two off an upgrade.
    return next(((a, b) for a, b in pairs if a.fingerprint_id != b.fingerprint_id), pairs[0])


def _latest_runs(db: Connection, series_id: int, count: int) -> list[RunRef]:
    """Return the series' latest runs that count, oldest first."""
    rows = db.execute(_LATEST_RUNS, {"series": series_id, "runs": count}).all()
    return [context.ref(row, row.telemetry) for row in reversed(rows)]
