"""The calls about findings, history and comparisons."""

from datetime import UTC, datetime

from grpc import StatusCode

from apufleet.v1 import comparison_pb2, finding_pb2, history_pb2
from apufleet_collector.findings import history, triage
from apufleet_collector.rpc.calls_base import Calls
from apufleet_collector.rpc.replies import fitting
from apufleet_collector.rpc.status_codes import Context, reported
from apufleet_collector.rpc.validation import check_request
from apufleet_collector.views import comparisons, exports, stacks


class AnalysisCalls(Calls):
    async def ListFindings(
        self, request: finding_pb2.ListFindingsRequest, context: Context
    ) -> finding_pb2.ListFindingsResponse:
        async with reported(context):
            check_request(request)
            return await self._database.read(fitting(triage.page), request, datetime.now(UTC))

    async def GetFinding(
        self, request: finding_pb2.GetFindingRequest, context: Context
    ) -> finding_pb2.GetFindingResponse:
        async with reported(context):
            check_request(request)
            found = await self._database.read(fitting(triage.get), request.id, datetime.now(UTC))
            return finding_pb2.GetFindingResponse(finding=found)

    async def AcknowledgeFinding(
        self, request: finding_pb2.AcknowledgeFindingRequest, context: Context
    ) -> finding_pb2.AcknowledgeFindingResponse:
        async with reported(context, conflict=StatusCode.FAILED_PRECONDITION):
            check_request(request)
            found = await self._change(request, triage.acknowledge, request, datetime.now(UTC))
            return finding_pb2.AcknowledgeFindingResponse(finding=found)

    async def AcceptFinding(
        self, request: finding_pb2.AcceptFindingRequest, context: Context
    ) -> finding_pb2.AcceptFindingResponse:
        async with reported(context, conflict=StatusCode.FAILED_PRECONDITION):
            check_request(request)
            found = await self._change(request, triage.accept, request, datetime.now(UTC))
            return finding_pb2.AcceptFindingResponse(finding=found)

    async def ListSeries(
        self, request: history_pb2.ListSeriesRequest, context: Context
    ) -> history_pb2.ListSeriesResponse:
        async with reported(context):
            check_request(request)
            return await self._database.read(fitting(history.page), request)

    async def Compare(
        self, request: comparison_pb2.CompareRequest, context: Context
    ) -> comparison_pb2.CompareResponse:
        async with reported(context):
            check_request(request)
            return await self._database.read(fitting(comparisons.compare), request)

    async def ListStacks(
        self, request: comparison_pb2.ListStacksRequest, context: Context
    ) -> comparison_pb2.ListStacksResponse:
        async with reported(context):
            check_request(request)
            return await self._database.read(fitting(stacks.group), request)

    async def ListResults(
        self, request: comparison_pb2.ListResultsRequest, context: Context
    ) -> comparison_pb2.ListResultsResponse:
        async with reported(context):
            check_request(request)
            return await self._database.read(exports.page, request)
