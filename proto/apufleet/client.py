"""A synchronous client for the collector's FleetService."""

import itertools
import logging
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime
from typing import Any, Self, TypeVar, Unpack, overload

import grpc
from google.protobuf.duration_pb2 import Duration

from apufleet.errors import ApufleetError, Conflict, InvalidInput, NotFound, Unavailable
from apufleet.names import COLLECTOR_PORT, parse_address, require_insecure_loopback
from apufleet.printing.terminal import safe
from apufleet.quantities import format_duration
from apufleet.requests import Names, SpecFields, Time, build_spec, listed, numbered, set_duration
from apufleet.v1 import fleet_pb2 as api
from apufleet.v1.check_pb2 import Catalogue
from apufleet.v1.event_pb2 import KernelEvent
from apufleet.v1.fleet_pb2_grpc import FleetServiceStub
from apufleet.v1.host_pb2 import Host
from apufleet.v1.job_pb2 import Job, JobSpec, JobState
from apufleet.v1.known_issue_pb2 import KnownIssue
from apufleet.v1.quarantine_pb2 import Quarantine
from apufleet.v1.result_pb2 import Verdict
from apufleet.v1.schedule_pb2 import Schedule
from apufleet.verdicts import FINAL_STATES

T = TypeVar("T")
log = logging.getLogger(__name__)

_MAX_MESSAGE = 64 << 20
_PAGE = 1000
# Long enough for a dropped connection to be made again, short enough to say "unreachable" promptly.
_RETRY_SECONDS = 1.5
_RETRY_PAUSE = 0.2
_CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", _MAX_MESSAGE),
    ("grpc.max_send_message_length", _MAX_MESSAGE),
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # Despite its name, this bounds one attempt to connect. The default is 20 s.
    ("grpc.min_reconnect_backoff_ms", 4000),
    # A watch can be silent for hours, so only pings tell a dead connection from a quiet one.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    # Otherwise a new client inherits an older one's failed connection.
    ("grpc.use_local_subchannel_pool", 1),
)
_DROPPED = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)
_REFUSALS = {
    grpc.StatusCode.INVALID_ARGUMENT: InvalidInput,
    grpc.StatusCode.OUT_OF_RANGE: InvalidInput,
    grpc.StatusCode.NOT_FOUND: NotFound,
    grpc.StatusCode.ALREADY_EXISTS: Conflict,
    grpc.StatusCode.FAILED_PRECONDITION: Conflict,
}


class Client:
    """Talks to one collector. Returns the API's own messages, and raises `apufleet.errors`.

    `timeout` bounds each request, in seconds. `patience` is how long `watch` and `wait` keep
    trying a collector that has gone away after it once answered.
    """

    def __init__(
        self,
        address: str = f"127.0.0.1:{COLLECTOR_PORT}",
        *,
        insecure: bool = False,
        timeout: float = 30.0,
        patience: float = 600.0,
    ) -> None:
        self.address = parse_address(address, COLLECTOR_PORT)
        require_insecure_loopback(self.address, insecure)
        self._timeout = timeout
        self._patience = patience
        self._answered = False
        proxy = ("grpc.enable_http_proxy", int(not self.address.is_loopback))
        self._channel = grpc.insecure_channel(str(self.address), (*_CHANNEL_OPTIONS, proxy))
        self._stub = FleetServiceStub(self._channel)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._channel.close()

    def hosts(self, labels: Mapping[str, str] | None = None) -> Iterator[Host]:
        """The hosts that have all of these labels, by name."""
        request = api.ListHostsRequest(labels=labels, page_size=_PAGE)
        for page in self._pages(self._stub.ListHosts, request):
            yield from page.hosts

    def host(self, name: str) -> Host:
        return self._call(self._stub.GetHost, api.GetHostRequest(name=name)).host

    def checks(self, host: str = "") -> Catalogue:
        """What this host can run, or what any host can."""
        return self._call(self._stub.ListChecks, api.ListChecksRequest(host=host)).catalogue

    def submit(
        self,
        checks: Names | JobSpec,
        *,
        hosts: Names = (),
        labels: Mapping[str, str] | None = None,
        all: bool = False,
        now: bool = False,
        deadline: Time | None = None,
        request_id: str = "",
        **fields: Unpack[SpecFields],
    ) -> list[Job]:
        """Queue one job on each host chosen by `hosts`, `labels` or `all`.

        For example: `submit("matmul", hosts="halo-1", params={"sizes": [1024]}, timeout="5m")`.
        """
        request = api.SubmitJobsRequest(
            spec=build_spec(checks, fields),
            hosts=api.HostSelector(names=listed(hosts), labels=labels, all=all),
            request_id=request_id or str(uuid.uuid4()),
            now=now,
        )
        if deadline is not None:
            set_duration(request.deadline, deadline)
        return list(self._call(self._stub.SubmitJobs, request).jobs)

    def job(self, job: str | Job) -> Job:
        """One job with all its results. Here and below, a unique prefix of an id will do."""
        return self._call(self._stub.GetJob, api.GetJobRequest(id=_id(job))).job

    def jobs(
        self,
        *,
        host: str = "",
        schedule: str = "",
        states: str | Iterable[str | int] = (),
        verdicts: str | Iterable[str | int] = (),
        limit: int | None = None,
    ) -> Iterator[Job]:
        """Jobs without their cases, newest first, as in `jobs(verdicts=["fail", "error"])`."""
        request = api.ListJobsRequest(
            host=host,
            schedule=schedule,
            states=numbered("state", states, JobState.items()),
            verdicts=numbered("verdict", verdicts, Verdict.items()),
            page_size=min(limit or _PAGE, _PAGE),
        )
        pages = self._pages(self._stub.ListJobs, request)
        return itertools.islice((job for page in pages for job in page.jobs), limit)

    def events(
        self,
        *,
        host: str = "",
        kinds: Names = (),
        since: datetime | Time | None = None,
        limit: int | None = None,
    ) -> Iterator[KernelEvent]:
        """Kernel events, newest first. `since` is a moment, or a length of time such as "2h"."""
        request = api.ListEventsRequest(
            host=host, kinds=listed(kinds), page_size=min(limit or _PAGE, _PAGE)
        )
        if isinstance(since, datetime):
            request.since.FromDatetime(since.astimezone())
        elif since is not None:
            set_duration(ago := Duration(), since)
            request.since.FromNanoseconds(time.time_ns() - ago.ToNanoseconds())
        pages = self._pages(self._stub.ListEvents, request)
        return itertools.islice((event for page in pages for event in page.events), limit)

    def add_known_issue(
        self,
        cases: Names,
        reason: str,
        *,
        job: str | Job = "",
        host: str = "",
        runtime: str = "",
        stack: Mapping[str, str] | None = None,
    ) -> KnownIssue:
        """Let failures of these cases warn on the stack that `job`, `host` or `stack` names."""
        request = api.CreateKnownIssueRequest(
            cases=listed(cases),
            reason=reason,
            job_id=_id(job),
            host=host,
            runtime=runtime,
            stack=stack,
        )
        return self._call(self._stub.CreateKnownIssue, request).known_issue

    def known_issues(self) -> Iterator[KnownIssue]:
        """Oldest first."""
        request = api.ListKnownIssuesRequest(page_size=_PAGE)
        for page in self._pages(self._stub.ListKnownIssues, request):
            yield from page.known_issues

    def remove_known_issue(self, issue: str | KnownIssue) -> KnownIssue:
        request = api.DeleteKnownIssueRequest(id=issue if isinstance(issue, str) else issue.id)
        return self._call(self._stub.DeleteKnownIssue, request).known_issue

    def cordon(
        self,
        hosts: Names = (),
        *,
        labels: Mapping[str, str] | None = None,
        all: bool = False,
        reason: str = "",
    ) -> list[Host]:
        """Stop the scheduled work of the hosts chosen by `hosts`, `labels` or `all`."""
        chosen = api.HostSelector(names=listed(hosts), labels=labels, all=all)
        request = api.CordonHostsRequest(hosts=chosen, cordoned=True, reason=reason)
        return list(self._call(self._stub.CordonHosts, request).hosts)

    def uncordon(
        self, hosts: Names = (), *, labels: Mapping[str, str] | None = None, all: bool = False
    ) -> list[Host]:
        chosen = api.HostSelector(names=listed(hosts), labels=labels, all=all)
        return list(self._call(self._stub.CordonHosts, api.CordonHostsRequest(hosts=chosen)).hosts)

    def apply_schedules(
        self,
        schedules: Iterable[Schedule],
        *,
        prune: bool = False,
        dry_run: bool = False,
        unpause: Names = (),
    ) -> list[api.ScheduleChange]:
        """Create or replace all of these or, if one is wrong, none. `prune` deletes the rest."""
        request = api.ApplySchedulesRequest(
            schedules=schedules, prune=prune, dry_run=dry_run, unpause=listed(unpause)
        )
        return list(self._call(self._stub.ApplySchedules, request).changes)

    def schedules(self) -> Iterator[Schedule]:
        """By name, with their next times."""
        request = api.ListSchedulesRequest(page_size=_PAGE)
        for page in self._pages(self._stub.ListSchedules, request):
            yield from page.schedules

    def pause_schedule(self, name: str) -> Schedule:
        request = api.PauseScheduleRequest(name=name, paused=True)
        return self._call(self._stub.PauseSchedule, request).schedule

    def resume_schedule(self, name: str) -> Schedule:
        return self._call(self._stub.PauseSchedule, api.PauseScheduleRequest(name=name)).schedule

    def run_schedule(self, name: str, *, request_id: str = "") -> list[Job]:
        """Fire it now. Its jobs wait for idleness, but not for a window."""
        request = api.RunScheduleRequest(name=name, request_id=request_id or str(uuid.uuid4()))
        return list(self._call(self._stub.RunSchedule, request).jobs)

    def remove_schedule(self, name: str) -> Schedule:
        """Delete it and cancel its unfinished jobs. Results are kept."""
        return self._call(self._stub.DeleteSchedule, api.DeleteScheduleRequest(name=name)).schedule

    def quarantines(self) -> Iterator[Quarantine]:
        """Newest first."""
        request = api.ListQuarantinesRequest(page_size=_PAGE)
        for page in self._pages(self._stub.ListQuarantines, request):
            yield from page.quarantines

    def clear_quarantine(self, quarantine: str | Quarantine) -> Quarantine:
        typed = quarantine if isinstance(quarantine, str) else quarantine.id
        request = api.ClearQuarantineRequest(id=typed)
        return self._call(self._stub.ClearQuarantine, request).quarantine

    def cancel(self, job: str | Job) -> Job:
        return self._call(self._stub.CancelJob, api.CancelJobRequest(id=_id(job))).job

    def watch(
        self, jobs: str | Job | Iterable[str | Job] | None = None, *, timeout: float | None = None
    ) -> Iterator[Job]:
        """Each job as it is now and as it changes, without its cases, until all have ended.

        With no argument it follows every job, for ever. Raises TimeoutError after `timeout`.
        """
        waiting = None if jobs is None else dict.fromkeys(_ids(jobs))
        unfinished: dict[str, Job] = {}
        end = None if timeout is None else time.monotonic() + timeout
        lost_at = None
        if not self._answered:
            self._ping()
        while waiting is None or waiting:
            try:
                if lost_at is not None:
                    self._ping()
                    lost_at = None
                    log.warning("connected to the collector again")
                missed = list(unfinished) if waiting is None else []
                for job in self._stream(list(waiting or ()), missed, end):
                    if job == unfinished.get(job.id):
                        continue
                    unfinished[job.id] = job
                    if job.state in FINAL_STATES:
                        del unfinished[job.id]
                    if waiting is not None:
                        _note(waiting, job)
                    yield job
                if waiting is None or waiting:
                    raise Unavailable(f"the collector at {self.address} ended the stream")
            except Unavailable:
                if lost_at is None:
                    lost_at = time.monotonic()
                    log.warning("lost the collector at %s; trying again", self.address)
                if end is not None and time.monotonic() >= end:
                    raise TimeoutError("the jobs have not ended yet") from None
                if time.monotonic() - lost_at >= self._patience:
                    raise
                time.sleep(_RETRY_PAUSE)

    @overload
    def wait(
        self,
        jobs: str | Job,
        *,
        timeout: float | None = None,
        on_update: Callable[[Job], object] | None = None,
    ) -> Job: ...

    @overload
    def wait(
        self,
        jobs: list[str] | list[Job] | Iterator[str | Job],
        *,
        timeout: float | None = None,
        on_update: Callable[[Job], object] | None = None,
    ) -> list[Job]: ...

    def wait(
        self,
        jobs: str | Job | Iterable[str | Job],
        *,
        timeout: float | None = None,
        on_update: Callable[[Job], object] | None = None,
    ) -> Job | list[Job]:
        """Wait for one job or several to end, and return them, in order, with their results."""
        ids = _ids(jobs)
        full: dict[str, str] = {}
        for job in self.watch(ids, timeout=timeout):
            full.update(dict.fromkeys(_prefixes(job.id), job.id))
            if on_update:
                on_update(job)
        requests = [api.GetJobRequest(id=full[typed]) for typed in ids]
        ended = [self._call(self._stub.GetJob, each, self._patience).job for each in requests]
        return ended[0] if isinstance(jobs, str | Job) else ended

    def _stream(self, ids: list[str], missed: list[str], end: float | None) -> Iterator[Job]:
        left = None if end is None else max(end - time.monotonic(), 0)
        call = self._stub.WatchJobs(api.WatchJobsRequest(ids=ids), timeout=left)
        try:
            # A stream of all jobs leaves out those that ended while we were cut off.
            for job in map(self.job, missed):
                if job.state in FINAL_STATES:
                    del job.cases[:], job.superseded_cases[:]
                    yield job
            for response in call:
                yield response.job
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                raise TimeoutError("the jobs have not ended yet") from None
            raise self._explain(error) from None
        finally:
            call.cancel()

    def _ping(self) -> None:
        self._call(self._stub.ListHosts, api.ListHostsRequest(page_size=1))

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
                time.sleep(_RETRY_PAUSE)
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
        if "connection refused" in details.lower():
            details = "nothing is listening there; is `apufleet-collector serve` running?"
        elif "failed to connect" in details.lower():
            details = "nothing there answers in gRPC; is that the collector's --listen address?"
        return Unavailable(f"cannot reach {collector}: {details}")


def _id(job: str | Job) -> str:
    return job.id if isinstance(job, Job) else job.strip().lower()


def _ids(jobs: str | Job | Iterable[str | Job]) -> list[str]:
    return [_id(jobs)] if isinstance(jobs, str | Job) else [_id(job) for job in jobs]


def _prefixes(job_id: str) -> list[str]:
    return [job_id[:length] for length in range(1, len(job_id) + 1)]


def _note(waiting: dict[str, None], job: Job) -> None:
    """Strike off a job that has ended. Keep another by its full id, which stays unique."""
    for prefix in _prefixes(job.id):
        waiting.pop(prefix, None)
    if job.state not in FINAL_STATES:
        waiting[job.id] = None
