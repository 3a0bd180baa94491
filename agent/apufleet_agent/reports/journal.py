"""An attempt's report as it grows, and the file that lets it outlive the agent.

The file has one JSON object a line, and is only ever appended to:

    {"format": 1, "boot_id": ..., "report": {"key": ...}}   first; and "offer", what was asked
    {"report": ...}                 part of an AttemptReport; the parts are merged in order. The
                                    one with the outcome has "cases", how many there are by then
    {"running": ..., "seconds": ...}  the CaseResult, as yet without verdict, about to run; and
                                    "telemetry", the attempt's so far, if there is more of it
    {"orphaned": true}              from the worker, on finding that the agent has died

A line that a crash or a full disk has torn is passed over. An attempt whose results are not all
there is lost, so that its job runs the missing cases again.
"""

import asyncio
import json
import logging
from collections import deque
from pathlib import Path
from typing import Any

from google.protobuf.json_format import MessageToDict, ParseDict, ParseError
from google.protobuf.message import Message

from apufleet.state_dirs import sync_to_disk
from apufleet.v1 import job_pb2
from apufleet.v1.agent_pb2 import AttemptKey, AttemptReport, Offer
from apufleet.v1.job_pb2 import Attempt
from apufleet.v1.result_pb2 import CaseResult, Telemetry
from apufleet_agent.reports import harm

log = logging.getLogger(__name__)

FORMAT = 1
# Enough to tell, after a crash, what the results say of each check.
_KEPT_OF_OFFER = ("spec", "finished", "fingerprint_digest", "schedule")


class Journal:
    """One attempt's report and its file. With no path, it is kept in memory alone."""

    def __init__(self, key: AttemptKey, path: Path | None = None) -> None:
        self.report = AttemptReport(key=key, attempt=Attempt(number=key.number))
        self.path = path
        # None if the file is from the first release, which did not keep it.
        self.offer: Offer | None = None
        # Bytes, with those that are not yet written.
        self.size = 0
        # Bytes of the report's parts so far, in the form in which they are sent.
        self.report_bytes = 0
        self._unwritten: deque[bytes] = deque()
        self._failing = False
        self._samples = 0

    @property
    def ended(self) -> bool:
        return self.report.attempt.outcome != job_pb2.ATTEMPT_OUTCOME_UNSPECIFIED

    def begin(self, boot_id: str, offer: Offer | None = None) -> None:
        """Put the start on disk, or raise OSError."""
        self.offer = offer
        if self.path:
            first = {"format": FORMAT, "boot_id": boot_id, "report": _plain(self.report)}
            if offer is not None:
                asked = _plain(offer)
                first["offer"] = {key: asked[key] for key in asked.keys() & _KEPT_OF_OFFER}
            self._queue(first)
            self._write()
            sync_to_disk(self.path)
            sync_to_disk(self.path.parent)

    def add(self, part: AttemptReport) -> None:
        self.report.MergeFrom(part)
        self.report_bytes += part.ByteSize()
        count = {"cases": len(self.report.cases)} if part.attempt.outcome else {}
        self._queue({"report": _plain(part), **count})
        self.catch_up()

    async def about_to_run(
        self, case: CaseResult, seconds: float, telemetry: Telemetry | None = None
    ) -> None:
        """Record and sync the next case, so that a power cut leaves its name and all results."""
        record = {"running": _plain(case), "seconds": seconds}
        if telemetry and telemetry.samples > self._samples:
            record["telemetry"], self._samples = _plain(telemetry), telemetry.samples
        self._queue(record)
        self.catch_up()
        await self.flush()

    async def flush(self) -> None:
        if self.path:
            try:
                await asyncio.to_thread(sync_to_disk, self.path)
            except OSError as error:
                self._complain(error)

    def catch_up(self) -> None:
        """Write the queued records. On a full disk they wait in memory, and are still sent."""
        try:
            self._write()
        except OSError as error:
            self._complain(error)

    def _queue(self, record: dict[str, Any]) -> None:
        # The leading newline closes a torn line.
        line = b"\n" + json.dumps(record, separators=(",", ":")).encode()
        self.size += len(line)
        if self.path:
            self._unwritten.append(line)

    def _write(self) -> None:
        while self.path and self._unwritten:
            with self.path.open("ab") as file:
                file.write(self._unwritten[0])
            self._unwritten.popleft()

    def _complain(self, error: OSError) -> None:
        if not self._failing:
            log.error("cannot write %s: %s; results are in memory only", self.path, error.strerror)
        self._failing = True


class NewerFormat(Exception):
    """A later release wrote the file."""


def recover(key: AttemptKey, path: Path, boot_id: str) -> Journal:
    """Read what an earlier agent left, and end the attempt if it did not."""
    journal = Journal(key, path)
    first_boot, running, has_result, seconds = "", None, False, 0.0
    telemetry = None
    journal.size = len(content := path.read_bytes())
    for line in content.splitlines():
        try:
            record = json.loads(line)
            if record.get("format", FORMAT) > FORMAT:
                raise NewerFormat
            first_boot = record.get("boot_id", first_boot)
            if "offer" in record:
                journal.offer = ParseDict(record["offer"], Offer(), ignore_unknown_fields=True)
            if "orphaned" in record:
                running = None
            elif "running" in record:
                running = ParseDict(record["running"], CaseResult(), ignore_unknown_fields=True)
                has_result, seconds = False, float(record["seconds"])
                if so_far := record.get("telemetry"):
                    telemetry = ParseDict(so_far, Telemetry(), ignore_unknown_fields=True)
            else:
                part = ParseDict(record["report"], AttemptReport(), ignore_unknown_fields=True)
                journal.report.MergeFrom(part)
                has_result = has_result or bool(part.cases)
                if record.get("cases", 0) > len(journal.report.cases):
                    _distrust(journal.report.attempt)
        except (ValueError, TypeError, KeyError, AttributeError, ParseError):
            continue
    if not journal.ended:
        # An agent that is shut down ends its attempt, so a reboot without that was unclean.
        if running and first_boot and boot_id and first_boot != boot_id:
            ending = harm.ending(harm.POWER_LOSS, running, has_result)
        else:
            reason = "the agent ended while the job was running"
            lost = Attempt(outcome=job_pb2.ATTEMPT_OUTCOME_LOST, reason=reason)
            ending = AttemptReport(attempt=lost)
        ending.attempt.MergeFrom(Attempt(seconds=seconds, telemetry=telemetry))
        journal.add(ending)
    return journal


def _distrust(attempt: Attempt) -> None:
    """Mark a damaged attempt as lost, unless it did harm, which ends the job in any case."""
    if not attempt.HasField("harm"):
        attempt.outcome = job_pb2.ATTEMPT_OUTCOME_LOST
        attempt.reason = "its file in the spool was damaged"


def _plain(message: Message) -> dict[str, Any]:
    return MessageToDict(message, preserving_proto_field_name=True)
