"""What agents are told of their hosts' health, and how to tell cheaply that it has changed."""

from collections import defaultdict
from collections.abc import Mapping
from datetime import datetime

from sqlalchemy import Connection, func, select

from apufleet.policy import standings as rules
from apufleet.v1.agent_pb2 import ConnectResponse, FailingCheck, FailingChecks
from apufleet.v1.standing_pb2 import CASE_STATE_FAILED, HealthRecord, Standing
from apufleet_collector.db.schema import findings, hosts, schedules, standings
from apufleet_collector.findings.shared_failures import FailureEvidence
from apufleet_collector.views import health_facts

_REVISIONS = select(func.count(), func.sum(standings.c.revision))
_UNENDED = select(func.count(), func.sum(findings.c.id)).where(findings.c.ended_at.is_(None))
_RELABELLED = select(func.count(), func.sum(hosts.c.relabelled)).where(hosts.c.relabelled > 0)
_WITH_GPUS = select(func.count(), func.sum(hosts.c.id)).where(hosts.c.had_gpu)
_SCHEDULES = select(*schedules.c["body", "paused", "since"]).order_by(schedules.c.id)
_FAILING = (
    select(standings.c.host_id, standings.c.digest)
    .where(standings.c.verdict == "fail")
    .order_by(standings.c.digest)
)


def revision(db: Connection) -> int:
    """Return a value that changes whenever any host's record does."""
    parts = (_REVISIONS, _UNENDED, _WITH_GPUS, _RELABELLED, _SCHEDULES)
    return hash(tuple(tuple(row) for query in parts for row in db.execute(query)))


def revisions(db: Connection, now: datetime) -> Mapping[int, int]:
    """Return, for any host's id, a value that changes whenever its record does."""
    asked = hash(tuple(map(tuple, db.execute(_SCHEDULES))))
    found: defaultdict[int, int] = defaultdict(lambda: asked)
    for query, host in (
        (_REVISIONS, standings.c.host_id),
        (_UNENDED, findings.c.host_id),
        (_WITH_GPUS, hosts.c.id),
        (_RELABELLED, hosts.c.id),
    ):
        for count, total, host_id in db.execute(query.add_columns(host).group_by(host)).all():
            found[host_id] = hash((found[host_id], count, total))
    evidence = FailureEvidence.of(db, now)
    for host_id, digest in db.execute(_FAILING).all():
        found[host_id] = hash((found[host_id], evidence.is_shared(host_id, digest)))
    return found


def read(db: Connection, judging: Mapping[int, bool], now: datetime) -> dict[int, ConnectResponse]:
    """Return a message for each host. `judging` says by id if its agent takes a HealthRecord."""
    found = {}
    for host_id, (facts, slow) in health_facts.read(db, now, list(judging)):
        if judging[host_id]:
            record = HealthRecord(
                standings=facts.standings,
                requirements=facts.requirements,
                findings=slow,
                time=now.timestamp(),
                had_gpu=facts.had_gpu,
            )
            found[host_id] = ConnectResponse(health_record=record)
        else:
            failing = [each for each in facts.standings if each.HasField("shared")]
            checks = [_failing_check(each) for each in failing if not each.variant]
            found[host_id] = ConnectResponse(failing=FailingChecks(checks=checks))
    return found


def _failing_check(standing: Standing) -> FailingCheck:
    failed = rules.groups(standing, CASE_STATE_FAILED)
    return FailingCheck(
        runtime=standing.runtime,
        check=standing.check,
        device=standing.device,
        job_id=standing.latest.job_id,
        build=failed[-1].run.build,
        shared_cases=sorted({each for _, each in rules.keys(failed)}) if standing.shared else (),
    )
