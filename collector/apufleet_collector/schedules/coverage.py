"""How far a schedule has got on the hosts that it selects."""

from collections import defaultdict
from datetime import datetime

from sqlalchemy import Connection, select

from apufleet.v1.schedule_pb2 import Schedule
from apufleet_collector.db.schema import hosts, jobs
from apufleet_collector.hosts import inventory
from apufleet_collector.schedules import schedules

NO_JOB = "no job yet"


def by_outcome(db: Connection, schedule: Schedule, now: datetime) -> dict[str, list[str]]:
    """The names of its hosts, by the verdict of their latest job or else by its state."""
    own = jobs.alias("own")
    of_schedule = own.c.schedule_id == schedules.find(db, schedule.name).id
    newest = select(own.c.id).where(of_schedule, own.c.host_id == hosts.c.id)
    newest = newest.order_by(own.c.id.desc()).limit(1).correlate(hosts)
    query = select(*jobs.c["host_id", "state", "verdict"])
    latest = {
        job.host_id: job.verdict if job.state == "finished" else job.state
        for job in db.execute(query.join_from(hosts, jobs, jobs.c.id == newest.scalar_subquery()))
    }
    found = defaultdict(list)
    for host in inventory.labelled(db, schedule.labels, now):
        found[latest.get(host.id, NO_JOB)].append(host.name)
    return found
