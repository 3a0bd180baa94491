"""FleetService: the operators' calls, each one transaction of the store."""

import asyncio
import time
from datetime import UTC, datetime

from grpc import StatusCode

from apufleet.errors import Unavailable
from apufleet.v1 import fleet_pb2 as api
from apufleet.v1.agent_pb2 import AttemptKey
from apufleet_collector.hosts import cordons, inventory, kernel_events
from apufleet_collector.jobs import known_issues, listing, quarantines, submissions, transitions
from apufleet_collector.rpc.calls_access import AccessCalls
from apufleet_collector.rpc.calls_analysis import AnalysisCalls
from apufleet_collector.rpc.interceptor import caller
from apufleet_collector.rpc.replies import fitting
from apufleet_collector.rpc.status_codes import Context, reported
from apufleet_collector.rpc.validation import check_request
from apufleet_collector.schedules import scheduler, schedules

# A watch rests this many times as long as its last look took, so that one of thousands of
# jobs cannot take over the collector. The cap is in seconds.
_WATCH_REST = 4
_MAX_WATCH_REST = 0.4


class FleetService(AnalysisCalls, AccessCalls):
    async def ListHosts(
        self, request: api.ListHostsRequest, context: Context
    ) -> api.ListHostsResponse:
        async with reported(context):
            check_request(request)
            return await self._database.read(fitting(inventory.page), request, datetime.now(UTC))

    async def GetHost(self, request: api.GetHostRequest, context: Context) -> api.GetHostResponse:
        async with reported(context):
            check_request(request)
            host = await self._database.read(inventory.get, request.name, datetime.now(UTC))
            return api.GetHostResponse(host=host)

    async def ListChecks(
        self, request: api.ListChecksRequest, context: Context
    ) -> api.ListChecksResponse:
        async with reported(context):
            check_request(request)
            catalogue = await self._database.read(inventory.checks, request.host)
            return api.ListChecksResponse(catalogue=catalogue)

    async def SubmitJobs(
        self, request: api.SubmitJobsRequest, context: Context
    ) -> api.SubmitJobsResponse:
        async with reported(context):
            check_request(request)
            queued = await self._change(
                request, submissions.submit, request, datetime.now(UTC), caller.get().name
            )
            for job in queued:
                if link := self._links.get(job.host):
                    link.wake()
            self._news.jobs_changed()
            return api.SubmitJobsResponse(jobs=queued)

    async def GetJob(self, request: api.GetJobRequest, context: Context) -> api.GetJobResponse:
        async with reported(context):
            check_request(request)
            job = await self._database.read(fitting(listing.get), request.id, datetime.now(UTC))
            return api.GetJobResponse(job=job)

    async def ListJobs(
        self, request: api.ListJobsRequest, context: Context
    ) -> api.ListJobsResponse:
        async with reported(context):
            check_request(request)
            return await self._database.read(fitting(listing.page), request, datetime.now(UTC))

    async def WatchJobs(  # type: ignore[override]
        self, request: api.WatchJobsRequest, context: Context
    ) -> None:
        async with reported(context):
            check_request(request)
            watch = await self._database.read(listing.start_watch, request.ids)
            # Tells a client that its watch is in place, even while there is nothing to send.
            await context.send_initial_metadata(())
            while not self._news.stopping:
                change, began = self._news.next_change, time.monotonic()
                changed, watch = await self._database.read(
                    listing.changes, watch, datetime.now(UTC)
                )
                rest = min(_WATCH_REST * (time.monotonic() - began), _MAX_WATCH_REST)
                for job in changed:
                    await context.write(api.WatchJobsResponse(job=job))
                if watch.over:
                    return
                await asyncio.sleep(rest)
                await change.wait()
            raise Unavailable("the collector is stopping")

    async def CancelJob(
        self, request: api.CancelJobRequest, context: Context
    ) -> api.CancelJobResponse:
        async with reported(context, conflict=StatusCode.FAILED_PRECONDITION):
            check_request(request)
            only_of = "" if caller.get().role == "admin" else caller.get().name
            job = await self._change(
                request, transitions.cancel, request.id, datetime.now(UTC), only_of
            )
            link = self._links.get(job.host)
            if link and job.attempts and not job.attempts[-1].outcome:
                link.cancel(AttemptKey(job_id=job.id, number=job.attempts[-1].number))
            self._news.jobs_changed()
            return api.CancelJobResponse(job=job)

    async def ListEvents(
        self, request: api.ListEventsRequest, context: Context
    ) -> api.ListEventsResponse:
        async with reported(context):
            check_request(request)
            return await self._database.read(fitting(kernel_events.page), request)

    async def CreateKnownIssue(
        self, request: api.CreateKnownIssueRequest, context: Context
    ) -> api.CreateKnownIssueResponse:
        async with reported(context):
            check_request(request)
            issue = await self._change(request, known_issues.create, request, datetime.now(UTC))
            return api.CreateKnownIssueResponse(known_issue=issue)

    async def ListKnownIssues(
        self, request: api.ListKnownIssuesRequest, context: Context
    ) -> api.ListKnownIssuesResponse:
        async with reported(context):
            check_request(request)
            return await self._database.read(known_issues.page, request)

    async def DeleteKnownIssue(
        self, request: api.DeleteKnownIssueRequest, context: Context
    ) -> api.DeleteKnownIssueResponse:
        async with reported(context):
            check_request(request)
            issue = await self._change(request, known_issues.remove, request.id)
            return api.DeleteKnownIssueResponse(known_issue=issue)

    async def CordonHosts(
        self, request: api.CordonHostsRequest, context: Context
    ) -> api.CordonHostsResponse:
        async with reported(context):
            check_request(request)
            changed = await self._change(request, cordons.change, request, datetime.now(UTC))
            self._news.urgent.set()
            return api.CordonHostsResponse(hosts=changed)

    async def ApplySchedules(
        self, request: api.ApplySchedulesRequest, context: Context
    ) -> api.ApplySchedulesResponse:
        async with reported(context):
            check_request(request)
            made = await self._change(request, schedules.apply, request, datetime.now(UTC))
            self._news.urgent.set()
            return api.ApplySchedulesResponse(changes=made)

    async def ListSchedules(
        self, request: api.ListSchedulesRequest, context: Context
    ) -> api.ListSchedulesResponse:
        async with reported(context):
            check_request(request)
            return await self._database.read(schedules.page, request, datetime.now(UTC))

    async def PauseSchedule(
        self, request: api.PauseScheduleRequest, context: Context
    ) -> api.PauseScheduleResponse:
        async with reported(context):
            check_request(request)
            schedule = await self._change(request, schedules.pause, request, datetime.now(UTC))
            self._news.urgent.set()
            return api.PauseScheduleResponse(schedule=schedule)

    async def RunSchedule(
        self, request: api.RunScheduleRequest, context: Context
    ) -> api.RunScheduleResponse:
        async with reported(context):
            check_request(request)
            serving = await self._change(
                request, scheduler.run_now, request, datetime.now(UTC), caller.get().name
            )
            self._news.urgent.set()
            return api.RunScheduleResponse(jobs=serving)

    async def DeleteSchedule(
        self, request: api.DeleteScheduleRequest, context: Context
    ) -> api.DeleteScheduleResponse:
        async with reported(context):
            check_request(request)
            schedule = await self._change(
                request, schedules.remove, request.name, datetime.now(UTC)
            )
            self._news.urgent.set()
            return api.DeleteScheduleResponse(schedule=schedule)

    async def ListQuarantines(
        self, request: api.ListQuarantinesRequest, context: Context
    ) -> api.ListQuarantinesResponse:
        async with reported(context):
            check_request(request)
            return await self._database.read(quarantines.page, request)

    async def ClearQuarantine(
        self, request: api.ClearQuarantineRequest, context: Context
    ) -> api.ClearQuarantineResponse:
        async with reported(context):
            check_request(request)
            cleared = await self._change(request, quarantines.clear, request.id)
            return api.ClearQuarantineResponse(quarantine=cleared)
