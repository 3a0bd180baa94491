"""What arrives over the network, made fit to store.

An operator's request is refused if it is unfit. A report is repaired instead, since the work behind
it is done and its agent could only send the same thing again.
"""

import functools
import math
import re
from collections.abc import MutableMapping

from google.protobuf.message import Message

from apufleet import names
from apufleet.errors import InvalidInput, quoted
from apufleet.quantities import MAX_SECONDS
from apufleet.v1.agent_pb2 import AgentStatus, AttemptReport, EventBatch, Hello
from apufleet.v1.check_pb2 import Catalogue
from apufleet.v1.event_pb2 import KernelEvent
from apufleet.v1.health_pb2 import HEALTH_UNTESTED, Health
from apufleet.v1.host_pb2 import Host
from apufleet.v1.job_pb2 import ATTEMPT_OUTCOME_LOST, Attempt
from apufleet.v1.result_pb2 import VERDICT_ERROR, CaseResult, Telemetry
from apufleet_collector.db.columns import OUTCOMES, VERDICTS
from apufleet_collector.rpc import size_limits

# Room to name 15,000 hosts of the longest name.
MAX_REQUEST_BYTES = 4 << 20
MAX_HELLO_BYTES = 4 << 20
# In characters. The short limit is for text that lists repeat for each job or host.
MAX_TEXT = 1 << 20
MAX_SHORT_TEXT = 4096
MAX_NAME = 256
MAX_IDENTIFIER = 128
MAX_HOST_BYTES = 1 << 20
MAX_RUNTIMES = 64
MAX_GPUS = 64
# Entries in a case's details, a fingerprint's components and a worker's variables.
MAX_ENTRIES = 256
MAX_MEASUREMENTS_A_CASE = 1000
MAX_SAMPLES = 10_000
# Twice what an agent keeps.
MAX_EVENTS = 2000
# Each costs a query, and a spool holds one or two.
MAX_ATTEMPTS_LISTED = 10_000
_MAX_THROTTLING = 32
# Beyond any reading in any unit, bytes and hertz included.
_MAX_READING = 1e18
# The end of the year 9999, after which a time has no JSON form.
_LAST_SECOND = 253_402_300_800


def check_request(request: Message) -> None:
    if request.ByteSize() > MAX_REQUEST_BYTES:
        raise InvalidInput(f"a request can take at most {MAX_REQUEST_BYTES >> 20} MiB")

    def refuse_nul(text: str) -> str:
        if "\0" in text:
            raise InvalidInput(f"{quoted(text)} has a NUL character")
        return text

    size_limits.map_text(request, refuse_nul)


def check_hello(hello: Hello) -> None:
    if hello.ByteSize() > MAX_HELLO_BYTES:
        raise InvalidInput(f"a Hello can take at most {MAX_HELLO_BYTES >> 20} MiB")
    if not 0 < len(hello.agent_id) <= MAX_IDENTIFIER:
        raise InvalidInput(f"agent_id must have 1 to {MAX_IDENTIFIER} characters")
    if len(hello.attempts) > MAX_ATTEMPTS_LISTED:
        raise InvalidInput(f"a Hello can list at most {MAX_ATTEMPTS_LISTED:,} attempts")
    sent = hello.catalogue.SerializeToString()
    if (fit := _fit_catalogue(sent)) != sent:
        hello.catalogue.ParseFromString(fit)
    check_host(hello.host)
    hello.agent_id = storable(hello.agent_id)
    hello.instance = storable(hello.instance, MAX_NAME)
    for key in hello.attempts:
        repair(key)


# A fleet has one catalogue for each agent version, and every host sends it after a restart.
@functools.lru_cache(maxsize=4)
def _fit_catalogue(sent: bytes) -> bytes:
    catalogue = Catalogue.FromString(sent)
    for variable in catalogue.variables:
        try:
            re.compile(variable.pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise InvalidInput(f"the pattern of {quoted(variable.name)}: {error}") from None
    repair(catalogue)
    return catalogue.SerializeToString()


def check_host(host: Host) -> None:
    if host.ByteSize() > MAX_HOST_BYTES:
        raise InvalidInput(f"a host's description can take at most {MAX_HOST_BYTES >> 20} MiB")
    if len(host.runtimes) > MAX_RUNTIMES or len(host.gpus) > MAX_GPUS:
        raise InvalidInput(f"a host can have at most {MAX_RUNTIMES} runtimes and {MAX_GPUS} GPUs")
    names.check_name("host", host.name)
    names.check_labels(host.labels)
    repair(host)
    for runtime in host.runtimes:
        names.check_name("runtime", runtime.name)
        runtime.fingerprint.digest = runtime.fingerprint.digest[:MAX_IDENTIFIER]
        _keep_first(runtime.fingerprint.components)


def repair(message: Message) -> None:
    size_limits.map_text(message, storable)


def storable(text: str, limit: int = MAX_SHORT_TEXT) -> str:
    """Return the text cut to the limit, and without NUL, which PostgreSQL cannot hold."""
    if len(text) <= limit and "\0" not in text:
        return text
    return size_limits.cut(text, limit).replace("\0", "\N{REPLACEMENT CHARACTER}")


def repair_status(status: AgentStatus) -> None:
    _keep_first(status.withheld_runtimes, MAX_RUNTIMES)
    del status.reasons[MAX_ENTRIES:]
    for reason in status.reasons:
        del reason.checks[MAX_ENTRIES:], reason.cases[MAX_ENTRIES:]
        if not reason.health or reason.health not in Health.values():
            reason.health = HEALTH_UNTESTED
        if not (0 <= reason.time.seconds < _LAST_SECOND and 0 <= reason.time.nanos < 10**9):
            reason.ClearField("time")
    repair(status)


def repair_report(report: AttemptReport) -> None:
    repair(report.key)
    del report.empty_steps[MAX_ENTRIES:]
    _repair_attempt(report.attempt)
    # First, since it bounds the work on the cases.
    size_limits.fit_report(report)
    for case in report.cases:
        _repair_case(case)


def repair_events(batch: EventBatch) -> None:
    del batch.events[: max(len(batch.events) - MAX_EVENTS, 0)]
    for each in batch.events:
        _repair_event(each.event)
        seconds = each.age.seconds + each.age.nanos / 1e9
        each.age.FromMicroseconds(round(min(max(seconds, 0), MAX_SECONDS) * 1e6))


def _repair_attempt(attempt: Attempt) -> None:
    if not OUTCOMES.word(attempt.outcome):
        attempt.reason = f"the report has an unknown outcome, {attempt.outcome}. {attempt.reason}"
        attempt.outcome = ATTEMPT_OUTCOME_LOST
    if not 0 <= attempt.seconds <= MAX_SECONDS:
        attempt.seconds = 0
    del attempt.kernel_events[: max(len(attempt.kernel_events) - MAX_EVENTS, 0)]
    for event in attempt.kernel_events:
        _repair_event(event)
    del attempt.environments[MAX_ENTRIES:]
    for environment in attempt.environments:
        _keep_first(environment.variables)
    _keep_first(attempt.fingerprint.components)
    _keep_first(attempt.software)
    attempt.fingerprint.digest = attempt.fingerprint.digest[:MAX_IDENTIFIER]
    _repair_telemetry(attempt.telemetry)
    repair(attempt)


def _repair_event(event: KernelEvent) -> None:
    repair(event)
    event.ClearField("time")
    event.kind = event.kind[:MAX_IDENTIFIER]
    event.boot_id = event.boot_id[:MAX_IDENTIFIER]
    # The column is signed.
    event.sequence %= 1 << 63
    if not 0 <= event.seconds_since_boot <= MAX_SECONDS:
        event.seconds_since_boot = 0


def _repair_case(case: CaseResult) -> None:
    """Repair a case field by field, which takes a fraction of the time of a walk by reflection."""
    _repair_fields(case, MAX_SHORT_TEXT, "id", "variant")
    _repair_fields(case, MAX_NAME, "check", "device", "definition")
    _repair_fields(case, MAX_TEXT, "message")
    if details := case.details:
        extra = _keep_first(details)
        entries = {storable(key, MAX_NAME): storable(details[key], MAX_TEXT) for key in details}
        details.clear()
        details.update(entries | ({"left_out.details": str(extra)} if extra else {}))
    if not VERDICTS.word(case.verdict):
        details["unknown_verdict"] = str(case.verdict)
        case.verdict = VERDICT_ERROR
    if not 0 <= case.seconds <= MAX_SECONDS:
        case.seconds = 0
    if case.HasField("telemetry"):
        _repair_telemetry(case.telemetry)
    if case.measurements:
        _repair_measurements(case)


def _repair_measurements(case: CaseResult) -> None:
    if (extra := len(case.measurements) - MAX_MEASUREMENTS_A_CASE) > 0:
        case.details["left_out.measurements"] = str(extra)
        del case.measurements[MAX_MEASUREMENTS_A_CASE:]
    for index, number in reversed(list(enumerate(case.measurements))):
        _repair_fields(number, MAX_NAME, "name", "unit")
        if not math.isfinite(number.value):
            # Not measured is never zero.
            case.details[f"not_finite.{number.name}"] = str(number.value)
            del case.measurements[index]
            if index == 0:
                # The next number must not pass for the benchmark's main one.
                case.definition = ""
            continue
        if (extra := len(number.samples) - MAX_SAMPLES) > 0:
            case.details[f"left_out.samples.{number.name}"] = str(extra)
            del number.samples[MAX_SAMPLES:]
        if not all(map(math.isfinite, number.samples)):
            number.samples[:] = list(filter(math.isfinite, number.samples))


def _repair_telemetry(telemetry: Telemetry) -> None:
    for field, value in telemetry.ListFields():
        if field.name == "throttling":
            kept = [
                {"reason": storable(each.reason, MAX_NAME), "ratio": each.ratio}
                for each in value[:_MAX_THROTTLING]
                if 0 <= each.ratio <= 1
            ]
            del value[:]
            for each in kept:
                value.add(**each)
        elif field.message_type and not (
            abs(value.minimum) + abs(value.mean) + abs(value.maximum) < _MAX_READING
        ):
            telemetry.ClearField(field.name)  # type: ignore[arg-type]


def _repair_fields(message: Message, limit: int, *fields: str) -> None:
    for field in fields:
        text = getattr(message, field)
        if len(text) > limit or "\0" in text:
            setattr(message, field, storable(text, limit))


def _keep_first(entries: MutableMapping[str, str], most: int = MAX_ENTRIES) -> int:
    """Delete all but the first entries by key, and return how many were deleted."""
    if len(entries) <= most:
        return 0
    for key in (extra := sorted(entries)[most:]):
        del entries[key]
    return len(extra)
