"""The report of a burn-in: the sensors under load and the speeds, each beside the peers'."""

from collections.abc import Iterator, Sequence
from statistics import median

from apufleet.case_ids import HOT, LOAD, STRESS
from apufleet.policy.comparison import is_timed
from apufleet.printing import changes, sensors, words
from apufleet.printing.sections import Section
from apufleet.printing.terminal import Cell
from apufleet.quantities import format_duration, format_quantity
from apufleet.v1.job_pb2 import Job
from apufleet.v1.result_pb2 import BETTER_LOWER, Telemetry

_MEMORY = f"{STRESS}/memory/"
# Speeds in a summary: those that lose the most, to heat or to the peers.
_SPEEDS_SHOWN = 10


def is_burn_in(job: Job) -> bool:
    return any(case.check == STRESS for case in job.cases)


def sections(job: Job, *, verbose: bool) -> list[Section]:
    return [each for each in (_load(job), _memory(job), _speeds(job, verbose)) if each.rows]


def _load(job: Job) -> Section:
    parts = [case for case in job.cases if case.id.startswith(LOAD)]
    rows: list[list[Cell]] = []
    seconds = dict.fromkeys((case.device for case in parts), 0.0)
    for case in parts:
        seconds[case.device] += case.seconds
        until = format_duration(round(seconds[case.device])) + f" on {case.device}" * (
            len(seconds) > 1
        )
        rows.append([until, words.verdict(case.verdict), *_sensors([case.telemetry])])
    notes = sensors.throttling([case.telemetry for case in parts])
    if len(job.attempts) > 1:
        notes.append(("breaks", f"it ran in {len(job.attempts)} stretches, and may have cooled"))
    header = ["until", "", "hottest", "mean clock", "mean power", "throttled", ""]
    if not any(any(row[2:]) for row in rows):
        total = format_duration(round(max(seconds.values(), default=0)))
        summary = f"{words.counted(len(parts), 'part')} in {total}; no sensor could be read"
        return Section("load", rows=[[summary]] * bool(parts), notes=notes)
    if job.peer_loads:
        rows.append([words.counted(len(job.peer_loads), "peer"), "", *_sensors(job.peer_loads)])
    return Section("load", header=header, rows=rows, right=range(2, 6), notes=notes)


def _sensors(parts: Sequence[Telemetry]) -> Iterator[str]:
    """Yield a row's cells, each the median of the parts that have that sensor."""
    for name, statistic, unit in (
        ("temperature_celsius", "maximum", "Cel"),
        ("clock_hertz", "mean", "Hz"),
        ("socket_power_watts", "mean", "W"),
    ):
        read = [getattr(each, name) for each in parts if each.HasField(name)]  # type: ignore[arg-type]
        yield format_quantity(median(getattr(it, statistic) for it in read), unit) if read else ""
    throttled = median(max((it.ratio for it in each.throttling), default=0) for each in parts)
    yield format_quantity(throttled, "1") if throttled else ""
    yield ""


def _memory(job: Job) -> Section:
    rows: list[list[Cell]] = [
        [case.id.removeprefix(_MEMORY), words.verdict(case.verdict), words.headline(case)]
        for case in job.cases
        if case.id.startswith(_MEMORY)
    ]
    return Section("memory", rows=rows)


def _speeds(job: Job, verbose: bool) -> Section:
    timed = {(case.id, case.device, case.variant): case for case in job.cases if is_timed(case)}
    ranked = []
    for (case_id, *place), hot in timed.items():
        cold = timed.get((case_id.removeprefix(HOT), place[0], place[1]))
        if cold is None or cold is hot:
            continue
        was, now, peers = cold.measurements[0], hot.measurements[0], cold.peer_value
        sign = -1 if was.better == BETTER_LOWER else 1
        heat, standing = (
            (now.value / was.value) ** sign - 1,
            peers and (was.value / peers) ** sign - 1,
        )
        row: list[Cell] = [cold.id, *(changes.quantity(it.value, it.unit) for it in (was, now))]
        row += [changes.speed(heat), changes.speed(standing) if peers else "", ""]
        ranked.append((min(heat, standing if peers else heat), row))
    rows = [row for _, row in sorted(ranked, key=lambda each: each[0])]
    shown, notes = rows[: None if verbose else _SPEEDS_SHOWN], []
    if shown != rows:
        notes.append(("", f"and {len(rows) - len(shown)} that lose less; --verbose lists all"))
    if not any(row[4] for row in rows):
        notes.append(("", "no peers: that takes a collector, and other hosts of this kind"))
    header = ["case", "cold", "hot", "hot to cold", "cold to peers", ""]
    return Section("speed", header=header, rows=shown, right=range(1, 5), notes=notes)
