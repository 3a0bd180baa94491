"""The limits on the size of messages, and the cutting of reports and replies to fit them."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from apufleet.errors import InvalidInput
from apufleet.v1 import job_pb2
from apufleet.v1.agent_pb2 import AttemptReport
from apufleet.v1.job_pb2 import Job
from apufleet.v1.result_pb2 import VERDICT_ERROR, CaseResult
from apufleet.verdicts import WORST_FIRST

P = ParamSpec("P")
M = TypeVar("M", bound=Message)

MAX_MESSAGE_BYTES = 64 << 20
# Leaves room for the response around a reply.
_MOST_BYTES = MAX_MESSAGE_BYTES - 4096
# A quarter, so that a job with a few such attempts can still be read whole.
MAX_REPORT_BYTES = 16 << 20
MAX_CASES = 50_000
MAX_MEASUREMENTS = 200_000
# In characters. The last leaves names and page tokens whole.
_EVER_SHORTER = (1 << 20, 1 << 16, 1 << 13, 1 << 11, 1 << 9)
# For the case that says what was left out.
_NOTE_BYTES = 4096


def fit_report(report: AttemptReport) -> None:
    """Cut a report to the limits, least important parts first. Losing a case adds an error."""
    count, check = len(report.cases), report.cases[0].check[:256] if report.cases else ""
    if count > MAX_CASES or sum(len(case.measurements) for case in report.cases) > MAX_MEASUREMENTS:
        _keep_worst(report, room=None)
    if not _shorten(report, MAX_REPORT_BYTES - _NOTE_BYTES):
        for case in report.cases:
            _drop_samples(case)
        rest = report.attempt.ByteSize()
        if rest > MAX_REPORT_BYTES // 2:
            for field in ("kernel_events", "environments", "software", "telemetry", "fingerprint"):
                report.attempt.ClearField(field)
        _keep_worst(report, room=MAX_REPORT_BYTES - 2 * _NOTE_BYTES - report.attempt.ByteSize())
    if left_out := count - len(report.cases):
        report.cases.add(
            check=check,
            id=f"{check}/report",
            device=report.cases[0].device[:256] if report.cases else "",
            verdict=VERDICT_ERROR,
            message=f"{left_out:,} of {count:,} cases were left out, since a report can hold "
            f"{MAX_CASES:,} cases, {MAX_MEASUREMENTS:,} measurements "
            f"and {MAX_REPORT_BYTES >> 20} MiB",
        )
        # Otherwise the job would be resumed, and run the missing cases again and again.
        if report.attempt.outcome == job_pb2.ATTEMPT_OUTCOME_YIELDED:
            report.attempt.outcome = job_pb2.ATTEMPT_OUTCOME_COMPLETED


def truncated(read: Callable[P, M]) -> Callable[P, M]:
    """Wrap a read for Database.read, so that its reply is cut to fit away from the event loop."""

    def read_and_fit(*args: P.args, **kwargs: P.kwargs) -> M:
        reply = read(*args, **kwargs)
        if _shorten(reply, _MOST_BYTES):
            return reply
        if not isinstance(reply, Job):
            raise InvalidInput(
                f"the reply would take more than {MAX_MESSAGE_BYTES >> 20} MiB; "
                "ask for less, or for a smaller page_size"
            )
        _abridge(reply)
        return reply

    return read_and_fit


def cut(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 3] + "..."


def map_text(message: Message, change: Callable[[str], str]) -> None:
    """Apply `change` to every string in the message, at any depth."""
    for field, value in message.ListFields():
        if field.type == FieldDescriptor.TYPE_STRING:
            if not field.is_repeated:
                if (text := change(value)) is not value:
                    setattr(message, field.name, text)
            elif (texts := [change(item) for item in value]) != value:
                value[:] = texts
        elif field.message_type is None:
            continue
        elif not field.message_type.GetOptions().map_entry:
            for part in value if field.is_repeated else [value]:
                map_text(part, change)
        elif field.message_type.fields_by_name["value"].type != FieldDescriptor.TYPE_STRING:
            continue
        elif (entries := {change(key): change(value[key]) for key in value}) != dict(value):
            value.clear()
            value.update(entries)


def _shorten(message: Message, most_bytes: int) -> bool:
    """Cut the message's longest texts until it fits. Returns whether it does."""
    if message.ByteSize() <= most_bytes:
        return True
    message.DiscardUnknownFields()
    for length in _EVER_SHORTER:
        map_text(message, lambda text, length=length: cut(text, length))  # type: ignore[misc]
        if message.ByteSize() <= most_bytes:
            return True
    return False


def _drop_samples(case: CaseResult) -> None:
    for number in case.measurements:
        if number.samples:
            case.details["left_out.samples"] = "all"
            del number.samples[:]


def _keep_worst(report: AttemptReport, room: int | None) -> None:
    """Keep as many of the worst cases as the limits allow, in their order. `room` is in bytes."""
    rank = {verdict: place for place, verdict in enumerate(WORST_FIRST)}
    ranks = [rank.get(case.verdict, 0) for case in report.cases]
    kept, numbers, size = [], 0, 0
    for index in sorted(range(len(ranks)), key=ranks.__getitem__)[: MAX_CASES - 1]:
        case = report.cases[index]
        # With the most that a tag and a length take.
        more, larger = numbers + len(case.measurements), size + case.ByteSize() + 6
        if more <= MAX_MEASUREMENTS and (room is None or larger <= room):
            kept.append(index)
            numbers, size = more, larger
    fewer = AttemptReport(cases=[report.cases[index] for index in sorted(kept)])
    del report.cases[:]
    report.cases.extend(fewer.cases)


def _abridge(job: Job) -> None:
    job.reason = "; ".join(filter(None, [job.reason, "it is too large to be shown whole"]))
    for case in (*job.cases, *job.superseded_cases):
        _drop_samples(case)
    for parts in (job.superseded_cases, job.cases, job.attempts):
        while parts and job.ByteSize() > _MOST_BYTES:
            del parts[len(parts) * 3 // 4 :]
