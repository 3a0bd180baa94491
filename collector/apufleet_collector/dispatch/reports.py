"""Attempts' results, stored and analysed in the transaction that acknowledges them."""

from collections.abc import Callable, Sequence

from sqlalchemy import Connection

from apufleet.v1.result_pb2 import CaseResult
from apufleet_collector.db import quotas
from apufleet_collector.findings import check_status, speed, updates
from apufleet_collector.findings.context import Run
from apufleet_collector.jobs import results


def take(
    db: Connection,
    reports: Sequence[tuple[Run, Sequence[CaseResult]]],
    settle: Callable[[], Sequence[str]],
    *,
    analyse: bool = True,
) -> None:
    """Reports of different hosts, which must be locked. Their attempts are already closed.

    `settle` is called once the results are stored, and gives the state of each one's job.
    """
    runs = [run for run, _ in reports]
    timed = speed.assign(db, reports) if analyse else [{} for _ in reports]
    case_ids = results.store(
        db,
        [
            (run.attempt_id, cases, {position: each.row.id for position, each in own.items()})
            for (run, cases), own in zip(reports, timed, strict=True)
        ],
    )
    states = settle()
    if not analyse:
        return
    ledgers = updates.of_runs(db, runs)
    speed.judge(db, zip(runs, timed, ledgers, strict=True))
    check_status.record(
        db,
        [
            check_status.Report(run, dict(zip(ids, cases, strict=True)), own, state == "finished")
            for (run, cases), ids, own, state in zip(
                reports, case_ids, ledgers, states, strict=True
            )
        ],
    )
    for run, own_ledger in zip(runs, ledgers, strict=True):
        own_ledger.close(run)
    quotas.check_analysis(db, [run.host_id for run in runs])
