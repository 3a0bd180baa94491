"""The fleet page and those behind it. Each reads one snapshot of the database."""

from collections.abc import Sequence
from datetime import UTC, datetime

from sqlalchemy import Connection
from starlette.requests import Request
from starlette.responses import Response

from apufleet import case_ids
from apufleet.errors import ApufleetError, InvalidInput, NotFound, Unavailable
from apufleet.printing import families, findings, jobs, receivers, schedules, sensors, tables
from apufleet.printing.words import fingerprint
from apufleet.v1 import finding_pb2, fleet_pb2
from apufleet.v1.finding_pb2 import Finding, ListFindingsRequest
from apufleet.v1.history_pb2 import ListSeriesRequest, Series
from apufleet_collector.db.columns import STATES, VERDICTS
from apufleet_collector.db.database import Database
from apufleet_collector.findings import time_series, triage
from apufleet_collector.hosts import inventory, kernel_events, stack_changes
from apufleet_collector.jobs import listing
from apufleet_collector.notify import outbox
from apufleet_collector.rpc.validation import check_request
from apufleet_collector.schedules import definitions
from apufleet_collector.views import fleet, health, health_facts
from apufleet_collector.views import jobs as job_views
from apufleet_collector.web import failing_cases, grid, paging, search
from apufleet_collector.web.rendering import page

_EVENTS_SHOWN = 5
_CHARTS = 12
_ROWS = 15
_LISTED = 50
_TROUBLES_SHOWN = 40
# In characters, as for a terminal: what a laptop's window holds of a benchmark's table.
_TABLE_WIDTH = 180
_URGENT_FIRST = (
    finding_pb2.FINDING_KIND_NEW_FAILURE,
    finding_pb2.FINDING_KIND_BACKEND_GONE,
    finding_pb2.FINDING_KIND_REGRESSION,
    finding_pb2.FINDING_KIND_DRIFT,
    finding_pb2.FINDING_KIND_OUTLIER,
    finding_pb2.FINDING_KIND_IMPROVEMENT,
)


class Pages:
    def __init__(self, database: Database, headlines: Sequence[str]) -> None:
        self._database = database
        self._headlines = headlines

    def fleet(self, request: Request) -> Response:
        filters, now = request.query_params, datetime.now(UTC)
        runtime = filters.get("runtime", "")
        with self._database.reading() as db:
            everyone, found = fleet.read(db, now), triage.unended(db, now)
            table = grid.build(everyone, health.of_hosts(db, now, runtime=runtime), found, filters)
            ids = {row.name: row.id for row in inventory.labelled(db, {}, now)}
            shown = [ids[row.host.name] for row in table.rows.items]
            verdicts, builds = fleet.verdicts(db, shown), fleet.on_other_builds(db, shown)
            verdicts = [each for each in verdicts if runtime in ("", each.runtime)]
            order = [check.name for check in inventory.checks(db, "").checks]
            context = {
                "grid": table,
                "checks": grid.fill(table.rows.items, verdicts, fleet.slowed(db), builds, order),
                "runnable": health_facts.runnable(db, shown, runtime),
                "fleet_size": len(everyone),
                "runtimes": inventory.runtime_names(db),
                "events": paging.cut(_events(found), _EVENTS_SHOWN, None),
                "coverage": triage.coverage(db),
                "undelivered": receivers.failures(outbox.states(db)),
            }
        return page(request, "fleet.html", 200, **context)

    def findings(self, request: Request) -> Response:
        now = datetime.now(UTC)
        states = (finding_pb2.FINDING_STATE_RESOLVED, finding_pb2.FINDING_STATE_ACCEPTED)
        with self._database.reading() as db:
            found = triage.unended(db, now)
            asked = ListFindingsRequest(states=states, page_size=_LISTED)
            asked.page_token = request.query_params.get("after", "")
            ended, judged = triage.page(db, asked, now), triage.coverage(db)
        events = paging.cut(_events(found), _LISTED, request.query_params.get("page"))
        return page(request, "findings.html", events=events, ended=ended, coverage=judged)

    def finding(self, request: Request) -> Response:
        asked = finding_pb2.GetFindingRequest(id=request.path_params["id"])
        check_request(asked)
        with self._database.reading() as db:
            found = triage.get(db, asked.id, datetime.now(UTC))
            worst = [case_ids.pattern_for(case.case_id) for case in found.cases[:2] if case.unit]
            timed = _series(db, found.host, worst, found.runtime, found.device) if worst else []
        drawn = paging.cut(timed, _CHARTS, request.query_params.get("charts"))
        return page(request, "finding.html", finding=found, drawn=drawn)

    def host(self, request: Request) -> Response:
        name, now = request.path_params["name"], datetime.now(UTC)
        given = request.query_params.get
        typed = given("case", "").split()
        check_request(ListSeriesRequest(host=name, cases=typed))
        unended = ListFindingsRequest(host=name, page_size=_ROWS)
        logged = fleet_pb2.ListEventsRequest(host=name, page_size=_ROWS)
        unended.page_token, logged.page_token = given("findings", ""), given("events", "")
        recent = fleet_pb2.ListJobsRequest(host=name, page_size=_ROWS)
        with self._database.reading() as db:
            host_id, host = inventory.find(db, name).id, health.host(db, name, now)
            [(_, (facts, _))] = health_facts.read(db, now, [host_id])
            own = triage.page(db, unended, now)
            worst = [each.cases[0].case_id for each in own.findings if each.cases[0].unit]
            usual = [*map(case_ids.pattern_for, worst), *self._headlines]
            timed = _series(db, name, typed or usual) or ([] if typed else _series(db, name, []))
            context = {
                "host": host,
                "reasons": [(it, failing_cases.of_reason(facts, it)) for it in host.health_reasons],
                "events": [[each] for event in _events(own.findings) for each in event],
                "older_findings": own.next_page_token,
                "verdicts": fleet.verdicts(db, [host_id]),
                "builds": fleet.on_other_builds(db, [host_id]),
                "slowed": fleet.slowed(db),
                "drawn": paging.cut(timed, _CHARTS, given("charts")),
                "coverage": triage.coverage(db, name),
                "steps": paging.cut(stack_changes.of_host(db, host_id), _ROWS, given("stacks")),
                "jobs": listing.page(db, recent, now).jobs,
                "kernel": kernel_events.page(db, logged),
            }
        return page(request, "host.html", 200, **context)

    def jobs(self, request: Request) -> Response:
        given, now = request.query_params.get, datetime.now(UTC)
        asked = fleet_pb2.ListJobsRequest(
            schedule=given("schedule", ""),
            states=filter(None, [STATES.value(given("state"))]),
            verdicts=filter(None, [VERDICTS.value(given("verdict"))]),
            page_size=_LISTED,
            page_token=given("after", ""),
        )
        check_request(asked)
        with self._database.reading() as db:
            typed, among = given("host", "").strip(), None
            if typed:
                names = [each.name for each in search.matching(fleet.read(db, now), typed)]
                # A whole name means that host alone, or halo-1 would bring halo-10 with it.
                among = [typed] if typed in names else names
            found = listing.page(db, asked, now, among)
        return page(request, "jobs.html", jobs=found.jobs, after=found.next_page_token, among=among)

    def job(self, request: Request) -> Response:
        asked = fleet_pb2.GetJobRequest(id=request.path_params["id"])
        check_request(asked)
        with self._database.reading() as db:
            job = job_views.get(db, asked.id, now := datetime.now(UTC))
            reasons = health.host(db, job.host, now).health_reasons
        verbose = bool(request.query_params.get("all"))
        telemetry = sensors.of_job(job, verbose=True)
        # A red cell names a case. It comes first, and in full however many others failed.
        wanted = request.query_params.get("case", "")
        named = [each for each in job.cases if each.id == wanted]
        troubles = families.troubles(named, verbose=True)
        troubles += families.troubles([c for c in job.cases if c.id != wanted], verbose=verbose)
        return page(
            request,
            "job.html",
            job=job,
            facts=jobs.facts(job),
            stack=fingerprint(job),
            contention=sensors.contention(job.cases),
            standing=failing_cases.reasons_of(reasons, job, wanted),
            troubles=troubles if verbose else troubles[:_TROUBLES_SHOWN],
            more=0 if verbose else max(len(troubles) - _TROUBLES_SHOWN, 0),
            sections=tables.of_results(job, _TABLE_WIDTH, verbose),
            telemetry=telemetry,
        )

    def schedules(self, request: Request) -> Response:
        now = datetime.now(UTC)
        with self._database.reading() as db:
            asked = fleet_pb2.ListSchedulesRequest(page_size=_LISTED)
            asked.page_token = request.query_params.get("after", "")
            found = definitions.page(db, asked, now)
            listed = [
                (each, schedules.facts(each), definitions.by_outcome(db, each, now))
                for each in found.schedules
            ]
        return page(request, "schedules.html", schedules=listed, after=found.next_page_token)


def refusal(request: Request, error: Exception) -> Response:
    """Return the page for a wrong address, or for a database that is down."""
    statuses = {NotFound: 404, InvalidInput: 400, Unavailable: 503}
    status = next((statuses[kind] for kind in statuses if isinstance(error, kind)), 404)
    message = str(error) if isinstance(error, ApufleetError) else "there is no such page"
    return page(request, "refusal.html", status, message=message)


def _events(found: Sequence[Finding]) -> list[list[Finding]]:
    """Group findings into events: the unanswered first, then by kind, and then the newest."""

    def urgency(event: list[Finding]) -> tuple[bool, int]:
        answered = all(each.state != finding_pb2.FINDING_STATE_OPEN for each in event)
        return answered, (*_URGENT_FIRST, event[0].kind).index(event[0].kind)

    return sorted(findings.events(found), key=urgency)


def _series(
    db: Connection, host: str, patterns: Sequence[str], runtime: str = "", device: str = ""
) -> list[Series]:
    """Return all of a host's matching series that have points, those that have changed first."""
    asked = ListSeriesRequest(host=host, cases=patterns, runtime=runtime, device=device)
    found: list[Series] = []
    while True:
        answer = time_series.page(db, asked)
        found += (each for each in answer.series if each.points)
        if not answer.next_page_token:
            return sorted(found, key=lambda each: -each.status)
        asked.page_token = answer.next_page_token
