"""One connection to a collector: deadlines, retries, pages, and errors put into words."""

import functools
import os
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self, TypeVar

import grpc

from apufleet import trust
from apufleet.client.channel import open_channel
from apufleet.client.locating import USUAL, locate
from apufleet.errors import (
    ApufleetError,
    Conflict,
    Denied,
    InvalidInput,
    NotFound,
    Unauthenticated,
    Unavailable,
)
from apufleet.names import COLLECTOR_PORT, parse_address, require_loopback
from apufleet.printing.terminal import safe
from apufleet.quantities import format_duration
from apufleet.requests import LAST, id_of
from apufleet.tokens import Secret
from apufleet.v1 import fleet_pb2 as api
from apufleet.v1.fleet_pb2_grpc import FleetServiceStub
from apufleet.v1.job_pb2 import Job

T = TypeVar("T")

# Long enough for a dropped connection to be made again, short enough to say "unreachable" promptly.
_RETRY_SECONDS = 1.5
RETRY_PAUSE = 0.2
_DROPPED = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)
_REFUSALS = {
    grpc.StatusCode.INVALID_ARGUMENT: InvalidInput,
    grpc.StatusCode.OUT_OF_RANGE: InvalidInput,
    grpc.StatusCode.NOT_FOUND: NotFound,
    grpc.StatusCode.ALREADY_EXISTS: Conflict,
    grpc.StatusCode.FAILED_PRECONDITION: Conflict,
    grpc.StatusCode.RESOURCE_EXHAUSTED: InvalidInput,
    grpc.StatusCode.PERMISSION_DENIED: Denied,
    grpc.StatusCode.UNAUTHENTICATED: Unauthenticated,
}


class Connection:
    """What every group of calls builds on."""

    _page_size = 1000

    def __init__(
        self,
        address: str | None = None,
        *,
        token: str | Secret | None = None,
        ca: str | os.PathLike[str] | None = None,
        insecure: bool = False,
        timeout: float = 30.0,
        patience: float = 600.0,
    ) -> None:
        named = None if address is None else parse_address(address, COLLECTOR_PORT)
        self.address = named or USUAL
        self._timeout = timeout
        self._patience = patience
        self._answered = False
        self._channel: grpc.Channel | None = None
        self._token, self._roots = None, None
        if insecure:
            require_loopback(self.address)
        else:
            given = Secret.parse(token) if isinstance(token, str) else token
            self.address, self._token = locate(named, given)
            self._roots = trust.read_roots(Path(ca)) if ca else None

    @functools.cached_property
    def _stub(self) -> FleetServiceStub:
        """Made at the first call, since a pinned CA has to be fetched."""
        give_up = time.monotonic() + _RETRY_SECONDS
        while self._channel is None:
            try:
                self._channel = open_channel(self.address, self._token, self._roots)
            except Unavailable:
                if time.monotonic() >= give_up:
                    raise
                time.sleep(RETRY_PAUSE)
        return FleetServiceStub(self._channel)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._channel:
            self._channel.close()

    def _ping(self) -> None:
        self._call(self._stub.ListHosts, api.ListHostsRequest(page_size=1))

    def _labels(self, labels: Mapping[str, str] | None) -> Mapping[str, str] | None:
        """For a list's request. A collector of 0.1.0 would ignore them, and list every host's."""
        if labels:
            page = self._call(self._stub.ListHosts, api.ListHostsRequest(page_size=1))
            # Health came in the same release.
            if page.hosts and not page.hosts[0].health:
                raise ApufleetError("the collector is too old to list these by label; upgrade it")
        return labels

    def _job_id(
        self, job: str | Job, host: str = "", labels: Mapping[str, str] | None = None
    ) -> str:
        """Settles once which job "last" is, so that a retry cannot mean a later one."""
        if (typed := id_of(job)) != LAST:
            return typed
        request = api.ListJobsRequest(host=host, labels=labels, page_size=1)
        page = self._call(self._stub.ListJobs, request)
        if not page.jobs:
            raise NotFound("there is no last job: none has been made yet")
        return page.jobs[0].id

    def _pages(self, method: Callable[..., T], request: Any) -> Iterator[T]:
        while True:
            page: Any = self._call(method, request)
            yield page
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    def _call(self, method: Callable[..., T], request: object, retry: float = _RETRY_SECONDS) -> T:
        """Every request is safe to repeat: a second one changes nothing more."""
        give_up = time.monotonic() + retry
        while True:
            try:
                response = method(request, timeout=self._timeout)
            except grpc.RpcError as error:
                if error.code() not in _DROPPED or time.monotonic() >= give_up:
                    raise self._explain(error) from None
                time.sleep(RETRY_PAUSE)
            else:
                self._answered = True
                return response

    def _explain(self, error: grpc.RpcError) -> ApufleetError:
        code, details = error.code(), safe(error.details() or "")
        collector = f"the collector at {self.address}"
        if code in _REFUSALS:
            return _REFUSALS[code](details)
        if code == grpc.StatusCode.DEADLINE_EXCEEDED:
            return Unavailable(f"{collector} did not answer in {format_duration(self._timeout)}")
        if code == grpc.StatusCode.UNIMPLEMENTED:
            return ApufleetError(f"{self.address} is not a collector, or is too old for this call")
        if code not in _DROPPED:
            return ApufleetError(f"{collector} failed ({code.name}): {details}")
        return Unavailable(f"cannot reach {collector}: {trust.explain(details)}")
