"""From the plain Python values that Client takes to the fields of the API's requests."""

from collections.abc import Iterable, Mapping
from datetime import UTC, datetime, timedelta
from typing import Any, TypedDict

from google.protobuf.duration_pb2 import Duration
from google.protobuf.timestamp_pb2 import Timestamp

from apufleet.choices import choose
from apufleet.errors import InvalidInput
from apufleet.moments import parse_end, parse_since, seconds_until
from apufleet.quantities import MAX_SECONDS, parse_duration
from apufleet.v1.job_pb2 import Job, JobSpec, Variant

Names = str | Iterable[str]
# Seconds, or text such as "5m".
Time = float | str | timedelta
# In place of a job's id: the newest job.
LAST = "last"


class SpecFields(TypedDict, total=False):
    """The fields of a JobSpec. A parameter's value may be a number or a list."""

    runtime: str
    devices: Names
    params: Mapping[str, object]
    cases: Names
    env: Mapping[str, object]
    variants: Iterable[Mapping[str, object]]
    seed: int | None
    timeout: Time | None
    strict: bool
    with_trial: bool


def build_spec(checks: Names | JobSpec, fields: SpecFields) -> JobSpec:
    for name in fields.keys() - SpecFields.__optional_keys__:
        raise TypeError(f"submit() got an unexpected keyword argument {name!r}")
    if isinstance(checks, JobSpec):
        if fields:
            raise TypeError(f"give {', '.join(fields)} in the JobSpec, not beside it")
        return checks
    seed = fields.get("seed")
    if seed is not None and not 0 <= seed < 2**32:
        raise InvalidInput(f"the seed must be from 0 to {2**32 - 1}")
    spec = JobSpec(
        checks=listed(checks),
        runtime=fields.get("runtime", ""),
        devices=listed(fields.get("devices", ())),
        params=_as_text(fields.get("params", {})),
        cases=listed(fields.get("cases", ())),
        env=_as_text(fields.get("env", {})),
        variants=[Variant(env=_as_text(env)) for env in fields.get("variants", ())],
        seed=seed,
        strict=fields.get("strict", False),
        with_trial=fields.get("with_trial", False),
    )
    if (timeout := fields.get("timeout")) is not None:
        set_duration(spec.timeout, timeout)
    return spec


def listed(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def set_duration(field: Duration, time: Time) -> None:
    if isinstance(time, timedelta):
        time = time.total_seconds()
    seconds = parse_duration(time) if isinstance(time, str) else time
    if not 0 <= seconds <= MAX_SECONDS:
        raise InvalidInput(f"{seconds} s is not a length of time from 0 to ten years")
    field.FromNanoseconds(round(seconds * 1e9))


def set_moment(field: Timestamp, since: datetime | Time) -> None:
    """From a moment, or from how long ago it was. Text may give either."""
    if isinstance(since, str):
        since = parse_since(since)
    elif not isinstance(since, datetime):
        set_duration(ago := Duration(), since)
        since = datetime.now(UTC) - ago.ToTimedelta()
    field.FromDatetime(since.astimezone())


def set_end(field: Duration, end: datetime | Time, *, repeatable: bool = False) -> None:
    """From a length of time, or from the moment at which it ends. Text may give either."""
    if isinstance(end, str):
        end = parse_end(end)
    if isinstance(end, datetime) and repeatable:
        # The time that is left would make each repeat a different request.
        raise InvalidInput("with a request id, give the deadline as a length of time, such as 8h")
    set_duration(field, seconds_until(end) if isinstance(end, datetime) else end)


def id_of(job: str | Job) -> str:
    return job.id if isinstance(job, Job) else job.strip().lower()


def numbered(
    kind: str, values: str | Iterable[str | int], enum: Iterable[tuple[str, int]]
) -> list[Any]:
    """An enum's numbers, from numbers or from words such as "queued"."""
    numbers = {name.rpartition("_")[2].lower(): number for name, number in enum if number}
    given = [values] if isinstance(values, str) else list(values)
    return [
        numbers[choose(kind, each, numbers)] if isinstance(each, str) else each for each in given
    ]


def _as_text(values: Mapping[str, object]) -> dict[str, str]:
    return {
        key: ",".join(map(str, value)) if isinstance(value, list | tuple | range) else str(value)
        for key, value in values.items()
    }
