"""What the schedules ask of each host, as its health counts it."""

import fnmatch
import functools
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

from sqlalchemy import Connection, select

from apufleet import specs
from apufleet.errors import InvalidInput
from apufleet.policy import check_runs, health_reasons
from apufleet.policy.check_runs import Place, Task
from apufleet.v1.host_pb2 import Runtime
from apufleet.v1.job_pb2 import JobSpec
from apufleet.v1.schedule_pb2 import Schedule
from apufleet.v1.standing_pb2 import Requirement
from apufleet_collector.db.schema import AnyRow, schedules
from apufleet_collector.hosts import inventory
from apufleet_collector.jobs import schedule_limits

# Of each of a host's runtimes: its name, default device, what it provides, and if it is on trial.
Runtimes = tuple[tuple[str, str, str, bool], ...]


class Asked(NamedTuple):
    requirements: Sequence[Requirement]
    # What any schedule runs there, even a paused one.
    places: frozenset[Place]


class Requirements:
    """Reads the schedules once, and unfolds each once for each kind of host."""

    def __init__(self, db: Connection) -> None:
        self._db = db
        rows = db.execute(select(schedules).order_by(schedules.c.name)).all()
        self._schedules = [(row, Schedule.FromString(row.body)) for row in rows]
        self._selectors = [dict(schedule.labels).items() for _, schedule in self._schedules]
        self._tasks = functools.cache(self._unfold)
        self._asked = functools.cache(self._gather)

    def of(
        self, labels: Mapping[str, str], catalogue_id: int, runtimes: Runtimes, joined: datetime
    ) -> Asked:
        own = labels.items()
        chosen = tuple(index for index, wanted in enumerate(self._selectors) if wanted <= own)
        oldest = min((self._schedules[index][0].since for index in chosen), default=joined)
        return self._asked(chosen, catalogue_id, runtimes, max(joined, oldest) if chosen else None)

    def _gather(
        self, chosen: tuple[int, ...], catalogue_id: int, runtimes: Runtimes, joined: datetime
    ) -> Asked:
        found: list[Requirement] = []
        places = set()
        for index in chosen:
            row, schedule = self._schedules[index]
            for tasks, options in self._tasks(index, catalogue_id, runtimes):
                places |= {task.place for task in tasks}
                if schedule.required or not row.paused:
                    found += _requirements(row, schedule, tasks, options, max(row.since, joined))
        return Asked(found, frozenset(places))

    def _unfold(
        self, index: int, catalogue_id: int, runtimes: Runtimes
    ) -> list[tuple[Sequence[Task], list[str]]]:
        """Return the tasks of each of a schedule's jobs, and the options that submit it."""
        catalogue = inventory.catalogue(self._db, catalogue_id)
        known = [
            Runtime(name=name, device=device, provides=has, trial=trial)
            for name, device, has, trial in runtimes
        ]
        try:
            resolved = specs.resolve_each(self._schedules[index][1].spec, catalogue, known)
        except InvalidInput:
            # Such as a runtime that this host does not have.
            return []
        return [(check_runs.tasks(spec, catalogue), _options(spec)) for spec in resolved]


def _requirements(
    row: AnyRow, schedule: Schedule, tasks: Sequence[Task], options: list[str], since: datetime
) -> list[Requirement]:
    checks = {task.place.check for task in tasks}
    return [
        Requirement(
            schedule=schedule.name,
            runtime=task.place.runtime,
            check=task.place.check,
            device=task.step.device,
            variant=task.place.variant,
            selection=task.selection,
            required=schedule.required,
            max_age=0 if row.paused else schedule.max_age.ToNanoseconds() / 1e9,
            period=0 if row.paused else _period(row.body),
            since=since.timestamp() if _has_cases(task, checks, schedule) else 0,
            options=options,
        )
        for task in tasks
    ]


@functools.lru_cache(maxsize=1024)
def _period(body: bytes) -> float:
    try:
        gap = schedule_limits.timetable(body).longest_gap()
    except InvalidInput:
        return 0
    return gap.total_seconds() if gap else 0


def _has_cases(task: Task, checks: set[str], schedule: Schedule) -> bool:
    """Whether a step is sure to have cases. A pattern may leave out the name of its check."""
    patterns = schedule.spec.cases
    if task.step.brief:
        # An agent of the first release does not report that a check has no brief case.
        return schedule.required and not patterns
    named = any(fnmatch.fnmatchcase(task.place.check, each.partition("/")[0]) for each in patterns)
    certain = named and all(each.partition("/")[0] != "*" for each in patterns)
    return not patterns or len(checks) == 1 or certain


def _options(spec: JobSpec) -> list[str]:
    found = [*spec.checks]
    found += health_reasons.options(spec.runtime, ",".join(spec.devices), "", spec.params)
    found += health_reasons.judging_options(spec)
    for name, values in (
        ("--case", spec.cases),
        ("--env", [f"{key}={value}" for key, value in sorted(spec.env.items())]),
        ("--variant", [specs.variant_name(variant.env) for variant in spec.variants]),
    ):
        found += [word for value in values for word in (name, value)]
    return found
