"""FleetService: the operators' calls, each of them one transaction."""

import asyncio
import functools
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from google.protobuf.message import Message
from grpc import StatusCode
from sqlalchemy import Connection

from apufleet.errors import Conflict, Unavailable
from apufleet.v1 import access_pb2, comparison_pb2, finding_pb2, health_pb2, history_pb2
from apufleet.v1 import fleet_pb2 as api
from apufleet.v1.agent_pb2 import AttemptKey
from apufleet.v1.fleet_pb2_grpc import FleetServiceServicer
from apufleet.v1.host_pb2 import Host
from apufleet.v1.notification_pb2 import TestReceiversRequest, TestReceiversResponse
from apufleet_collector.access import audit_log, tokens
from apufleet_collector.db.database import Database
from apufleet_collector.findings import known_failures, time_series, triage
from apufleet_collector.hosts import (
    connections,
    cordons,
    inventory,
    kernel_events,
    labelling,
    renaming,
)
from apufleet_collector.jobs import known_issues, listing, quarantines, submission, transitions
from apufleet_collector.maintenance import pruning, retention
from apufleet_collector.notify import outbox
from apufleet_collector.notify.receivers import Receiver, send_tests
from apufleet_collector.rpc.agents.stream import AgentStream
from apufleet_collector.rpc.interceptor import caller
from apufleet_collector.rpc.signals import Signals
from apufleet_collector.rpc.size_limits import truncated
from apufleet_collector.rpc.status_codes import Context, reported
from apufleet_collector.rpc.validation import check_request
from apufleet_collector.schedules import definitions, scheduler
from apufleet_collector.views import comparisons, exports, health, jobs, stacks

P = ParamSpec("P")
T = TypeVar("T")
Method = TypeVar("Method", bound=Callable[..., Awaitable[Any]])

# A watch rests this many times as long as its last poll took, so that one of thousands of
# jobs cannot take over the collector. The cap is in seconds.
_WATCH_REST = 4
_MAX_WATCH_REST = 0.4


def _call(conflict: StatusCode = StatusCode.ALREADY_EXISTS) -> Callable[[Method], Method]:
    """Validate a call's request, and end it with the status that fits any error."""

    def decorate(method: Method) -> Method:
        @functools.wraps(method)
        async def checked(self: object, request: Message, context: Context) -> Any:
            async with reported(context, conflict):
                check_request(request)
                return await method(self, request, context)

        return cast(Method, checked)

    return decorate


def _label(db: Connection, request: api.LabelHostsRequest, now: datetime) -> list[Host]:
    ids = [row.id for row in inventory.selected(db, request.hosts)]
    for host_id in connections.lock_many(db, ids):
        labelling.from_operator(db, host_id, request.labels, list(request.remove))
    return inventory.several(db, ids, now)


class FleetService(FleetServiceServicer):
    def __init__(
        self,
        database: Database,
        signals: Signals,
        streams: Mapping[str, AgentStream],
        pin: str,
        receivers: Sequence[Receiver] = (),
    ) -> None:
        self._database = database
        self._signals = signals
        self._streams = streams
        # The pin of the CA that new tokens trust.
        self._pin = pin
        self._receivers = receivers

    async def _change(
        self,
        request: Message,
        work: Callable[Concatenate[Connection, P], T],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        """Do the work, and add who asked for it to the audit log, in one transaction."""
        who = caller.get()

        def recorded(db: Connection) -> T:
            outcome = work(db, *args, **kwargs)
            if not getattr(request, "dry_run", False):
                audit_log.record(db, who, request, datetime.now(UTC))
            return outcome

        return await self._database.write(recorded)

    @_call()
    async def ListHosts(
        self, request: api.ListHostsRequest, context: Context
    ) -> api.ListHostsResponse:
        return await self._database.read(truncated(health.host_page), request, datetime.now(UTC))

    @_call()
    async def GetHost(self, request: api.GetHostRequest, context: Context) -> api.GetHostResponse:
        host = await self._database.read(health.host, request.name, datetime.now(UTC))
        return api.GetHostResponse(host=host)

    @_call()
    async def GetStatus(
        self, request: health_pb2.GetStatusRequest, context: Context
    ) -> health_pb2.GetStatusResponse:
        status = await self._database.read(truncated(health.status), request, datetime.now(UTC))
        status.receivers.extend(await self._database.read(outbox.states))
        status.database_problem = self._database.problem
        return status

    @_call()
    async def ListChecks(
        self, request: api.ListChecksRequest, context: Context
    ) -> api.ListChecksResponse:
        catalogue = await self._database.read(inventory.checks, request.host)
        return api.ListChecksResponse(catalogue=catalogue)

    @_call()
    async def ListEvents(
        self, request: api.ListEventsRequest, context: Context
    ) -> api.ListEventsResponse:
        return await self._database.read(truncated(kernel_events.page), request)

    @_call()
    async def CordonHosts(
        self, request: api.CordonHostsRequest, context: Context
    ) -> api.CordonHostsResponse:
        now = datetime.now(UTC)
        changed = await self._change(request, cordons.change, request, now)
        await self._database.read(health.fill_in, changed, now)
        self._signals.urgent.set()
        return api.CordonHostsResponse(hosts=changed)

    @_call()
    async def LabelHosts(
        self, request: api.LabelHostsRequest, context: Context
    ) -> api.LabelHostsResponse:
        now = datetime.now(UTC)
        changed = await self._change(request, _label, request, now)
        await self._database.read(health.fill_in, changed, now)
        return api.LabelHostsResponse(hosts=changed)

    @_call(conflict=StatusCode.FAILED_PRECONDITION)
    async def RenameHost(
        self, request: access_pb2.RenameHostRequest, context: Context
    ) -> access_pb2.RenameHostResponse:
        replaced = await self._change(request, renaming.rename, request, datetime.now(UTC))
        for name in {request.name, request.new_name} & self._streams.keys():
            self._streams[name].end(Unavailable("the host has been renamed"))
        if replaced:
            await asyncio.shield(pruning.retire(self._database, replaced))
        return access_pb2.RenameHostResponse()

    @_call(conflict=StatusCode.FAILED_PRECONDITION)
    async def DeleteHost(
        self, request: access_pb2.DeleteHostRequest, context: Context
    ) -> access_pb2.DeleteHostResponse:
        await self._change(request, retention.begin_retirement, request.name, datetime.now(UTC))
        # The deletion goes on if the client's deadline passes.
        await asyncio.shield(pruning.retire(self._database, request.name))
        return access_pb2.DeleteHostResponse()

    @_call()
    async def SubmitJobs(
        self, request: api.SubmitJobsRequest, context: Context
    ) -> api.SubmitJobsResponse:
        queued = await self._change(
            request, submission.submit, request, datetime.now(UTC), caller.get().owner
        )
        for job in queued:
            if stream := self._streams.get(job.host):
                stream.wake()
        self._signals.jobs_changed()
        return api.SubmitJobsResponse(jobs=queued)

    @_call()
    async def GetJob(self, request: api.GetJobRequest, context: Context) -> api.GetJobResponse:
        job = await self._database.read(truncated(jobs.get), request.id, datetime.now(UTC))
        return api.GetJobResponse(job=job)

    @_call()
    async def ListJobs(
        self, request: api.ListJobsRequest, context: Context
    ) -> api.ListJobsResponse:
        return await self._database.read(truncated(listing.page), request, datetime.now(UTC))

    @_call()
    async def WatchJobs(  # type: ignore[override]
        self, request: api.WatchJobsRequest, context: Context
    ) -> None:
        watch = await self._database.read(listing.start_watch, request.ids)
        # Tells a client that its watch is in place, even while there is nothing to send.
        await context.send_initial_metadata(())
        while not self._signals.stopping:
            change, began = self._signals.next_change, time.monotonic()
            changed, watch = await self._database.read(listing.changes, watch, datetime.now(UTC))
            rest = min(_WATCH_REST * (time.monotonic() - began), _MAX_WATCH_REST)
            for job in changed:
                await context.write(api.WatchJobsResponse(job=job))
            if watch.over:
                return
            await asyncio.sleep(rest)
            await change.wait()
        raise Unavailable("the collector is stopping")

    @_call(conflict=StatusCode.FAILED_PRECONDITION)
    async def CancelJob(
        self, request: api.CancelJobRequest, context: Context
    ) -> api.CancelJobResponse:
        only_of = "" if caller.get().role == "admin" else caller.get().owner
        job = await self._change(
            request, transitions.cancel, request.id, datetime.now(UTC), only_of
        )
        stream = self._streams.get(job.host)
        if stream and job.attempts and not job.attempts[-1].outcome:
            stream.cancel(AttemptKey(job_id=job.id, number=job.attempts[-1].number))
        self._signals.jobs_changed()
        return api.CancelJobResponse(job=job)

    @_call()
    async def CreateKnownIssue(
        self, request: api.CreateKnownIssueRequest, context: Context
    ) -> api.CreateKnownIssueResponse:
        issue = await self._change(request, known_failures.create, request, datetime.now(UTC))
        return api.CreateKnownIssueResponse(known_issue=issue)

    @_call()
    async def ListKnownIssues(
        self, request: api.ListKnownIssuesRequest, context: Context
    ) -> api.ListKnownIssuesResponse:
        return await self._database.read(known_issues.page, request)

    @_call()
    async def DeleteKnownIssue(
        self, request: api.DeleteKnownIssueRequest, context: Context
    ) -> api.DeleteKnownIssueResponse:
        issue = await self._change(request, known_failures.remove, request.id, datetime.now(UTC))
        return api.DeleteKnownIssueResponse(known_issue=issue)

    @_call()
    async def ListQuarantines(
        self, request: api.ListQuarantinesRequest, context: Context
    ) -> api.ListQuarantinesResponse:
        return await self._database.read(quarantines.page, request)

    @_call()
    async def ClearQuarantine(
        self, request: api.ClearQuarantineRequest, context: Context
    ) -> api.ClearQuarantineResponse:
        cleared = await self._change(request, quarantines.clear, request.id)
        return api.ClearQuarantineResponse(quarantine=cleared)

    @_call()
    async def ApplySchedules(
        self, request: api.ApplySchedulesRequest, context: Context
    ) -> api.ApplySchedulesResponse:
        made = await self._change(request, definitions.apply, request, datetime.now(UTC))
        self._signals.urgent.set()
        return api.ApplySchedulesResponse(changes=made)

    @_call()
    async def ListSchedules(
        self, request: api.ListSchedulesRequest, context: Context
    ) -> api.ListSchedulesResponse:
        return await self._database.read(definitions.page, request, datetime.now(UTC))

    @_call()
    async def PauseSchedule(
        self, request: api.PauseScheduleRequest, context: Context
    ) -> api.PauseScheduleResponse:
        schedule = await self._change(request, definitions.pause, request, datetime.now(UTC))
        self._signals.urgent.set()
        return api.PauseScheduleResponse(schedule=schedule)

    @_call()
    async def RunSchedule(
        self, request: api.RunScheduleRequest, context: Context
    ) -> api.RunScheduleResponse:
        serving = await self._change(
            request, scheduler.run_now, request, datetime.now(UTC), caller.get().owner
        )
        self._signals.urgent.set()
        return api.RunScheduleResponse(jobs=serving)

    @_call()
    async def DeleteSchedule(
        self, request: api.DeleteScheduleRequest, context: Context
    ) -> api.DeleteScheduleResponse:
        schedule = await self._change(request, definitions.remove, request.name, datetime.now(UTC))
        self._signals.urgent.set()
        return api.DeleteScheduleResponse(schedule=schedule)

    @_call()
    async def ListFindings(
        self, request: finding_pb2.ListFindingsRequest, context: Context
    ) -> finding_pb2.ListFindingsResponse:
        return await self._database.read(truncated(triage.page), request, datetime.now(UTC))

    @_call()
    async def GetFinding(
        self, request: finding_pb2.GetFindingRequest, context: Context
    ) -> finding_pb2.GetFindingResponse:
        found = await self._database.read(truncated(triage.get), request.id, datetime.now(UTC))
        return finding_pb2.GetFindingResponse(finding=found)

    @_call(conflict=StatusCode.FAILED_PRECONDITION)
    async def AcknowledgeFinding(
        self, request: finding_pb2.AcknowledgeFindingRequest, context: Context
    ) -> finding_pb2.AcknowledgeFindingResponse:
        found = await self._change(request, triage.acknowledge, request, datetime.now(UTC))
        return finding_pb2.AcknowledgeFindingResponse(finding=found)

    @_call(conflict=StatusCode.FAILED_PRECONDITION)
    async def AcceptFinding(
        self, request: finding_pb2.AcceptFindingRequest, context: Context
    ) -> finding_pb2.AcceptFindingResponse:
        found = await self._change(request, triage.accept, request, datetime.now(UTC))
        return finding_pb2.AcceptFindingResponse(finding=found)

    @_call()
    async def ListSeries(
        self, request: history_pb2.ListSeriesRequest, context: Context
    ) -> history_pb2.ListSeriesResponse:
        return await self._database.read(truncated(time_series.page), request)

    @_call()
    async def Compare(
        self, request: comparison_pb2.CompareRequest, context: Context
    ) -> comparison_pb2.CompareResponse:
        return await self._database.read(truncated(comparisons.compare), request)

    @_call()
    async def ListStacks(
        self, request: comparison_pb2.ListStacksRequest, context: Context
    ) -> comparison_pb2.ListStacksResponse:
        return await self._database.read(truncated(stacks.group), request)

    @_call()
    async def ListResults(
        self, request: comparison_pb2.ListResultsRequest, context: Context
    ) -> comparison_pb2.ListResultsResponse:
        return await self._database.read(exports.page, request)

    @_call()
    async def CreateToken(
        self, request: access_pb2.CreateTokenRequest, context: Context
    ) -> access_pb2.CreateTokenResponse:
        by, now = caller.get().name, datetime.now(UTC)
        return await self._change(request, tokens.create, request, self._pin, by, now)

    @_call()
    async def ListTokens(
        self, request: access_pb2.ListTokensRequest, context: Context
    ) -> access_pb2.ListTokensResponse:
        return await self._database.read(tokens.page, request, datetime.now(UTC))

    @_call()
    async def RevokeToken(
        self, request: access_pb2.RevokeTokenRequest, context: Context
    ) -> access_pb2.RevokeTokenResponse:
        token = await self._change(request, tokens.revoke, request, datetime.now(UTC))
        return access_pb2.RevokeTokenResponse(token=token)

    @_call()
    async def ReadmitHost(
        self, request: access_pb2.ReadmitHostRequest, context: Context
    ) -> access_pb2.ReadmitHostResponse:
        await self._change(request, tokens.readmit, request.name, datetime.now(UTC))
        return access_pb2.ReadmitHostResponse()

    @_call()
    async def ListChanges(
        self, request: access_pb2.ListChangesRequest, context: Context
    ) -> access_pb2.ListChangesResponse:
        return await self._database.read(audit_log.page, request)

    @_call(conflict=StatusCode.FAILED_PRECONDITION)
    async def TestReceivers(
        self, request: TestReceiversRequest, context: Context
    ) -> TestReceiversResponse:
        if not self._receivers:
            raise Conflict("this collector has no receivers; start it with --notify URL")
        await self._database.write(audit_log.record, caller.get(), request, datetime.now(UTC))
        return await send_tests(self._receivers)
