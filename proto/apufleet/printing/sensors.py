"""The telemetry of a job's run, and the warning that its timings were taken under contention."""

from collections import defaultdict
from collections.abc import Sequence

from apufleet.printing import words
from apufleet.printing.sections import Section
from apufleet.printing.terminal import Cell
from apufleet.quantities import format_quantity
from apufleet.v1.job_pb2 import Job
from apufleet.v1.result_pb2 import CONDITIONS_DISTURBED, CaseResult, Range, Telemetry

# By field of Telemetry: its name and unit.
_SENSORS = {
    "temperature_celsius": ("temperature", "Cel"),
    "socket_power_watts": ("socket power", "W"),
    "clock_hertz": ("GPU clock", "Hz"),
    "busy_ratio": ("GPU busy", "1"),
    "gtt_bytes": ("GTT in use", "B"),
    "cpu_busy_ratio": ("CPU busy", "1"),
}
_LIMITS = {
    "prochot": "the board's PROCHOT signal",
    "spl": "the sustained power limit",
    "fppt": "the fast power limit",
    "sppt": "the slow power limit",
    "thm_core": "the CPU's heat",
    "thm_gfx": "the GPU's heat",
    "thm_soc": "the SoC's heat",
}


def contention(cases: Sequence[CaseResult]) -> str:
    """Nothing if no timing was disturbed."""
    timed = [case for case in cases if case.conditions and case.measurements]
    disturbed = sum(case.conditions == CONDITIONS_DISTURBED for case in timed)
    if not disturbed:
        return ""
    return (
        f"other work was using the host during {disturbed} of "
        f"{words.counted(len(timed), 'timing')}. A disturbed timing may be slow, and is kept out "
        "of baselines; run again on an idle host."
    )


def of_job(job: Job, *, verbose: bool) -> list[Section]:
    """Over all its attempts. Only a job that timed something has it unasked."""
    parts = [each.telemetry for each in job.attempts if each.telemetry.samples]
    if not parts or not (verbose or any(case.definition or case.conditions for case in job.cases)):
        return []
    rows: list[list[Cell]] = []
    for field, (name, unit) in _SENSORS.items():
        if found := _combined(parts, field):
            values = (found.minimum, found.mean, found.maximum)
            rows.append([name, *(format_quantity(value, unit) for value in values), ""])
    samples = sum(part.samples for part in parts)
    return [
        Section(
            "telemetry",
            f" during the run, {words.counted(samples, 'sample')}",
            ["sensor", "min", "mean", "max", ""],
            rows,
            right=range(1, 4),
            notes=throttling(parts),
        )
    ]


def _combined(parts: Sequence[Telemetry], field: str) -> Range | None:
    read = [part for part in parts if part.HasField(field)]  # type: ignore[arg-type]
    if not read:
        return None
    ranges: list[Range] = [getattr(part, field) for part in read]
    total = sum(each.mean * part.samples for each, part in zip(ranges, read, strict=True))
    return Range(
        minimum=min(each.minimum for each in ranges),
        mean=total / sum(part.samples for part in read),
        maximum=max(each.maximum for each in ranges),
    )


def throttling(parts: Sequence[Telemetry]) -> list[tuple[str, str]]:
    """None seen is not said, since not every chip tells."""
    samples = sum(part.samples for part in parts)
    active: defaultdict[str, float] = defaultdict(float)
    for part in parts:
        for each in part.throttling:
            active[each.reason] += each.ratio * part.samples
    return [
        (
            "throttled",
            f"in {format_quantity(count / samples, '1')} of the samples by "
            + (f"{_LIMITS[reason]} ({reason})" if reason in _LIMITS else reason),
        )
        for reason, count in sorted(active.items(), key=lambda item: -item[1])
    ]
