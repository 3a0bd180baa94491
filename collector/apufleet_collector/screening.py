"""What arrives over the network, made fit to store.

An operator's request is refused if it is unfit. A report is repaired instead, since the work behind
it is done and its agent could only send the same thing again.
"""

import math
import re
from collections.abc import Callable

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from apufleet import names
from apufleet.errors import InvalidInput, quoted
from apufleet.quantities import MAX_SECONDS
from apufleet.v1.agent_pb2 import AttemptReport, EventBatch, Hello
from apufleet.v1.event_pb2 import KernelEvent
from apufleet.v1.host_pb2 import Host
from apufleet.v1.job_pb2 import ATTEMPT_OUTCOME_LOST
from apufleet.v1.result_pb2 import VERDICT_ERROR, CaseResult
from apufleet_collector.store.words import OUTCOMES, VERDICTS

# Room to name 15,000 hosts of the longest name.
MAX_REQUEST_BYTES = 4 << 20
MAX_HELLO_BYTES = 4 << 20
# In characters. The short limit is for text that lists repeat for each job or host.
MAX_TEXT = 1 << 20
MAX_SHORT_TEXT = 4096
MAX_IDENTIFIER = 128


def check_request(request: Message) -> None:
    if request.ByteSize() > MAX_REQUEST_BYTES:
        raise InvalidInput(f"a request can take at most {MAX_REQUEST_BYTES >> 20} MiB")

    def refuse_nul(text: str) -> str:
        if "\0" in text:
            raise InvalidInput(f"{quoted(text)} has a NUL character")
        return text

    _map_text(request, refuse_nul)


def check_hello(hello: Hello) -> None:
    if hello.ByteSize() > MAX_HELLO_BYTES:
        raise InvalidInput(f"a Hello can take at most {MAX_HELLO_BYTES >> 20} MiB")
    if not 0 < len(hello.agent_id) <= MAX_IDENTIFIER:
        raise InvalidInput(f"agent_id must have 1 to {MAX_IDENTIFIER} characters")
    for variable in hello.catalogue.variables:
        try:
            re.compile(variable.pattern)
        except re.error as error:
            raise InvalidInput(f"the pattern of {quoted(variable.name)}: {error}") from None
    check_host(hello.host)
    repair(hello)


def check_host(host: Host) -> None:
    names.check_name("host", host.name)
    names.check_labels(host.labels)
    repair(host)
    for runtime in host.runtimes:
        names.check_name("runtime", runtime.name)
        runtime.fingerprint.digest = runtime.fingerprint.digest[:MAX_IDENTIFIER]


def repair(message: Message, limit: int = MAX_SHORT_TEXT) -> None:
    """Cut long text, and replace NUL, which PostgreSQL cannot hold."""
    _map_text(message, lambda text: _storable(text, limit))


def repair_report(report: AttemptReport) -> None:
    repair(report, MAX_TEXT)
    attempt = report.attempt
    if not OUTCOMES.word(attempt.outcome):
        attempt.reason = f"the report has an unknown outcome, {attempt.outcome}. {attempt.reason}"
        attempt.outcome = ATTEMPT_OUTCOME_LOST
    attempt.reason = _storable(attempt.reason, MAX_SHORT_TEXT)
    repair(attempt.harm)
    attempt.fingerprint.digest = attempt.fingerprint.digest[:MAX_IDENTIFIER]
    if not math.isfinite(attempt.seconds):
        attempt.seconds = 0
    for case in report.cases:
        _repair_case(case)
    for event in attempt.kernel_events:
        _repair_event(event)


def repair_events(batch: EventBatch) -> None:
    for each in batch.events:
        _repair_event(each.event)
        seconds = each.age.seconds + each.age.nanos / 1e9
        each.age.FromMicroseconds(round(min(max(seconds, 0), MAX_SECONDS) * 1e6))


def _repair_event(event: KernelEvent) -> None:
    repair(event)
    event.ClearField("time")
    event.kind = event.kind[:MAX_IDENTIFIER]
    event.boot_id = event.boot_id[:MAX_IDENTIFIER]
    # The column is signed.
    event.sequence %= 1 << 63
    if not math.isfinite(event.seconds_since_boot):
        event.seconds_since_boot = 0


def _repair_case(case: CaseResult) -> None:
    case.id = _storable(case.id, MAX_SHORT_TEXT)
    if not VERDICTS.word(case.verdict):
        case.details["unknown_verdict"] = str(case.verdict)
        case.verdict = VERDICT_ERROR
    if not math.isfinite(case.seconds):
        case.seconds = 0
    for index, number in reversed(list(enumerate(case.measurements))):
        if not math.isfinite(number.value):
            # Not measured is never zero.
            case.details[f"not_finite.{number.name}"] = str(number.value)
            del case.measurements[index]
        elif not all(map(math.isfinite, number.samples)):
            number.samples[:] = list(filter(math.isfinite, number.samples))


def _storable(text: str, limit: int) -> str:
    if len(text) > limit:
        text = text[: limit - 3] + "..."
    return text.replace("\0", "\N{REPLACEMENT CHARACTER}")


def _map_text(message: Message, change: Callable[[str], str]) -> None:
    """Apply `change` to every string in the message, at any depth. All maps here hold text."""
    for field, value in message.ListFields():
        if field.type == FieldDescriptor.TYPE_STRING:
            if not field.is_repeated:
                if (text := change(value)) is not value:
                    setattr(message, field.name, text)
            elif (texts := [change(item) for item in value]) != value:
                value[:] = texts
        elif field.message_type is None:
            continue
        elif field.message_type.GetOptions().map_entry:
            if (entries := {change(key): change(value[key]) for key in value}) != dict(value):
                value.clear()
                value.update(entries)
        else:
            for part in value if field.is_repeated else [value]:
                _map_text(part, change)
