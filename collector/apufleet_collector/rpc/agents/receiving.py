"""Storing what an agent resends until it is acknowledged, whatever is wrong with it.

Only a database that cannot be used goes unanswered, since that alone is cured by waiting.
"""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

from apufleet.errors import InvalidInput, Unavailable
from apufleet.v1.agent_pb2 import AttemptKey, AttemptReport, EventBatch
from apufleet.v1.job_pb2 import ATTEMPT_OUTCOME_COMPLETED, Attempt
from apufleet_collector.db.database import Database
from apufleet_collector.dispatch import reports
from apufleet_collector.hosts import kernel_events
from apufleet_collector.rpc import size_limits, validation
from apufleet_collector.rpc.agents.group_commit import Groups

# Bytes. Such a report is repaired in less time than it takes to hand it to a thread.
_SMALL_REPORT = 8 << 10
_SEE_LOG = "the collector's log has the cause"
# PostgreSQL's class of errors for a value that is too large, which its driver calls operational.
_PROGRAM_LIMIT_EXCEEDED = "54"

log = logging.getLogger(__name__)


async def report(
    database: Database, groups: Groups, host_id: int, host: str, sent: AttemptReport
) -> str:
    """Store a report, without analysis if that fails. Returns why it was refused, or ""."""
    key = AttemptKey(job_id=validation.storable(sent.key.job_id), number=sent.key.number)
    what = f"the report of {host} on job {key.job_id[:64]!r}"

    async def store_unanalysed(version: AttemptReport) -> str:
        now = datetime.now(UTC)
        return await database.write(reports.store_report, host_id, version, now, analyse=False)

    with _logged(f"cannot store {what}"):
        if (size := sent.ByteSize()) > _SMALL_REPORT:
            await asyncio.to_thread(validation.repair_report, sent)
        else:
            validation.repair_report(sent)
        with _logged(f"cannot analyse {what}") as causes:
            return await groups.reports.write(host, (host_id, sent), size)
        why = causes[0] if isinstance(causes[0], InvalidInput) else _SEE_LOG
        said = filter(None, [sent.attempt.reason, f"stored without analysis: {why}"])
        sent.attempt.reason = size_limits.cut("; ".join(said), validation.MAX_SHORT_TEXT)
        return await store_unanalysed(sent)
    refusal = f"the report could not be stored; {_SEE_LOG}"
    # An attempt that ran to its end with a reason and no cases ends its job as an error.
    ending = Attempt(outcome=ATTEMPT_OUTCOME_COMPLETED, reason=refusal)
    with _logged(f"cannot even end the attempt behind {what}"):
        await store_unanalysed(AttemptReport(key=key, attempt=ending))
    return refusal


async def events(
    database: Database, host_id: int, host: str, batch: EventBatch, heard_at: datetime
) -> None:
    with _logged(f"dropping a batch of kernel events from {host}"):
        await asyncio.to_thread(validation.repair_events, batch)
        await database.write(kernel_events.store, host_id, batch.events, heard_at)


@contextmanager
def _logged(what: str) -> Iterator[list[Exception]]:
    """Log an error that sending the same again would only repeat, and go on after the block."""
    causes: list[Exception] = []
    try:
        yield causes
    except Exception as error:
        state = getattr(getattr(error.__context__, "orig", None), "sqlstate", None) or ""
        if isinstance(error, Unavailable) and not state.startswith(_PROGRAM_LIMIT_EXCEEDED):
            raise
        causes.append(error)
        # A driver's message goes on to repeat the statement and its values.
        cause = size_limits.cut(str(error).partition("\n")[0], 500)
        log.error("%s: %s", what, cause, exc_info=not isinstance(error, InvalidInput))
