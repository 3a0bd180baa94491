"""The calls about tokens, the admission of hosts, and the record of changes."""

import asyncio
from datetime import UTC, datetime

from grpc import StatusCode

from apufleet.v1 import access_pb2
from apufleet_collector.access import audit_log, tokens
from apufleet_collector.maintenance import pruning, retirement
from apufleet_collector.rpc.calls_base import Calls
from apufleet_collector.rpc.interceptor import caller
from apufleet_collector.rpc.status_codes import Context, reported
from apufleet_collector.rpc.validation import check_request


class AccessCalls(Calls):
    async def CreateToken(
        self, request: access_pb2.CreateTokenRequest, context: Context
    ) -> access_pb2.CreateTokenResponse:
        async with reported(context):
            check_request(request)
            by, now = caller.get().name, datetime.now(UTC)
            return await self._change(request, tokens.create, request, self._pin, by, now)

    async def ListTokens(
        self, request: access_pb2.ListTokensRequest, context: Context
    ) -> access_pb2.ListTokensResponse:
        async with reported(context):
            check_request(request)
            return await self._database.read(tokens.page, request, datetime.now(UTC))

    async def RevokeToken(
        self, request: access_pb2.RevokeTokenRequest, context: Context
    ) -> access_pb2.RevokeTokenResponse:
        async with reported(context):
            check_request(request)
            token = await self._change(request, tokens.revoke, request, datetime.now(UTC))
            return access_pb2.RevokeTokenResponse(token=token)

    async def ReadmitHost(
        self, request: access_pb2.ReadmitHostRequest, context: Context
    ) -> access_pb2.ReadmitHostResponse:
        async with reported(context):
            check_request(request)
            await self._change(request, tokens.readmit, request.name, datetime.now(UTC))
            return access_pb2.ReadmitHostResponse()

    async def ListChanges(
        self, request: access_pb2.ListChangesRequest, context: Context
    ) -> access_pb2.ListChangesResponse:
        async with reported(context):
            check_request(request)
            return await self._database.read(audit_log.page, request)

    async def DeleteHost(
        self, request: access_pb2.DeleteHostRequest, context: Context
    ) -> access_pb2.DeleteHostResponse:
        async with reported(context, conflict=StatusCode.FAILED_PRECONDITION):
            check_request(request)
            await self._change(request, retirement.begin, request.name, datetime.now(UTC))
            # It goes on if the client's deadline passes.
            await asyncio.shield(pruning.retire(self._database, request.name))
            return access_pb2.DeleteHostResponse()
