"""The schedules that a machine gets when it is first watched. After that they are the user's."""

from typing import TYPE_CHECKING

from apufleet.errors import InvalidInput
from apufleet.v1.job_pb2 import JobSpec
from apufleet.v1.schedule_pb2 import Schedule

if TYPE_CHECKING:
    from apufleet import Client


def _schedules(zone: str) -> list[Schedule]:
    """They have no windows, so a machine that is off or busy at night is tested once it is idle."""
    spec = JobSpec(checks=["correctness", "benchmark"], runtime="all")
    return [
        Schedule(
            name="after-changes",
            spec=spec,
            on_stack_change=True,
            on_join=True,
            learn_baselines=True,
        ),
        Schedule(
            name="nightly",
            spec=spec,
            cron="0 3 * * *",
            time_zone=zone,
            learn_baselines=True,
            priority=-1,
        ),
    ]


def add_schedules(client: "Client") -> None:
    """In this machine's time zone, or in UTC where that is not the name of a place."""
    # Part of the collector's extra.
    import tzlocal

    try:
        client.apply_schedules(_schedules(tzlocal.get_localzone_name() or "UTC"))
    except (LookupError, ValueError, InvalidInput):
        client.apply_schedules(_schedules("UTC"))
