"""The calls about hosts, jobs, kernel events and known issues."""

import itertools
import uuid
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from typing import Unpack

from google.protobuf.timestamp_pb2 import Timestamp

from apufleet.client.connection import Connection
from apufleet.errors import ApufleetError
from apufleet.names import matching_hosts
from apufleet.requests import (
    Names,
    SpecFields,
    Time,
    build_spec,
    listed,
    numbered,
    set_end,
    set_moment,
)
from apufleet.v1 import fleet_pb2 as api
from apufleet.v1.check_pb2 import Catalogue
from apufleet.v1.event_pb2 import KernelEvent
from apufleet.v1.health_pb2 import GetStatusRequest, GetStatusResponse, Health
from apufleet.v1.host_pb2 import Host
from apufleet.v1.job_pb2 import Job, JobSpec, JobState
from apufleet.v1.known_issue_pb2 import KnownIssue
from apufleet.v1.notification_pb2 import TestReceiversRequest, TestReceiversResponse
from apufleet.v1.result_pb2 import Verdict


class JobCalls(Connection):
    def status(
        self, labels: Mapping[str, str] | None = None, *, host: str = ""
    ) -> GetStatusResponse:
        """The hosts with these labels, counted by health, and their problems grouped by cause."""
        return self._call(self._stub.GetStatus, GetStatusRequest(labels=labels, host=host))

    def test_receivers(self) -> TestReceiversResponse:
        """Send a test message to each of the collector's receivers, and say which arrived."""
        self._ping()
        return self._call(self._stub.TestReceivers, TestReceiversRequest(), retry=0)

    def hosts(
        self,
        labels: Mapping[str, str] | None = None,
        *,
        names: Names = (),
        health: str | Iterable[str | int] = (),
    ) -> Iterator[Host]:
        """The hosts with all of these labels, by name: `hosts(names="halo-*", health="stale")`."""
        wanted = numbered("health", health, Health.items())
        typed = listed(names)
        # A name is unknown only if no host has it, whatever its labels.
        request = api.ListHostsRequest(labels=None if typed else labels, page_size=self._page_size)
        pages = self._pages(self._stub.ListHosts, request)
        found: Iterable[Host] = (host for page in pages for host in page.hosts)
        if typed:
            known = {host.name: host for host in found}
            named = (known[name] for name in matching_hosts(typed, known))
            found = (each for each in named if (labels or {}).items() <= dict(each.labels).items())
        return (host for host in found if not wanted or _health_of(host) in wanted)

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
        deadline: datetime | Time | None = None,
        request_id: str = "",
        **fields: Unpack[SpecFields],
    ) -> list[Job]:
        """Queue one job on each host chosen by `hosts` (names or patterns), `labels` or `all`.

        For example: `submit("matmul", hosts="halo-1", params={"sizes": [1024]}, timeout="5m")`.
        With `runtime="all"`, a host gets a job in each runtime that can run some of the checks.
        """
        request = api.SubmitJobsRequest(
            spec=build_spec(checks, fields),
            hosts=api.HostSelector(names=listed(hosts), labels=labels, all=all),
            request_id=request_id or str(uuid.uuid4()),
            now=now,
        )
        if deadline is not None:
            set_end(request.deadline, deadline, repeatable=bool(request_id))
        return list(self._call(self._stub.SubmitJobs, request).jobs)

    def job(self, job: str | Job) -> Job:
        """One job with all its results. Here and below, the start of an id will do, or "last"."""
        return self._call(self._stub.GetJob, api.GetJobRequest(id=self._job_id(job))).job

    def jobs(
        self,
        *,
        host: str = "",
        labels: Mapping[str, str] | None = None,
        schedule: str = "",
        states: str | Iterable[str | int] = (),
        verdicts: str | Iterable[str | int] = (),
        since: datetime | Time | None = None,
        limit: int | None = None,
    ) -> Iterator[Job]:
        """Jobs without their cases, newest first, as in `jobs(verdicts=["fail", "error"])`."""
        request = api.ListJobsRequest(
            host=host,
            labels=self._labels(labels),
            schedule=schedule,
            states=numbered("state", states, JobState.items()),
            verdicts=numbered("verdict", verdicts, Verdict.items()),
            page_size=min(limit or self._page_size, self._page_size),
        )
        pages = self._pages(self._stub.ListJobs, request)
        found: Iterator[Job] = (job for page in pages for job in page.jobs)
        if since is not None:
            set_moment(first := Timestamp(), since)
            start = first.ToNanoseconds()
            found = itertools.takewhile(lambda job: job.created_at.ToNanoseconds() >= start, found)
        return itertools.islice(found, limit)

    def cancel(self, job: str | Job) -> Job:
        return self._call(self._stub.CancelJob, api.CancelJobRequest(id=self._job_id(job))).job

    def events(
        self,
        *,
        host: str = "",
        labels: Mapping[str, str] | None = None,
        kinds: Names = (),
        since: datetime | Time | None = None,
        limit: int | None = None,
    ) -> Iterator[KernelEvent]:
        """Kernel events, newest first. `since` is a moment or an age: "2026-12-24", "2h"."""
        request = api.ListEventsRequest(
            host=host,
            labels=self._labels(labels),
            kinds=listed(kinds),
            page_size=min(limit or self._page_size, self._page_size),
        )
        if since is not None:
            set_moment(request.since, since)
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
            job_id=self._job_id(job),
            host=host,
            runtime=runtime,
            stack=stack,
        )
        return self._call(self._stub.CreateKnownIssue, request).known_issue

    def known_issues(self) -> Iterator[KnownIssue]:
        """Oldest first."""
        request = api.ListKnownIssuesRequest(page_size=self._page_size)
        for page in self._pages(self._stub.ListKnownIssues, request):
            yield from page.known_issues

    def remove_known_issue(self, issue: str | KnownIssue) -> KnownIssue:
        request = api.DeleteKnownIssueRequest(id=issue if isinstance(issue, str) else issue.id)
        return self._call(self._stub.DeleteKnownIssue, request).known_issue


def _health_of(host: Host) -> int:
    if not host.health:
        raise ApufleetError("the collector is too old to judge hosts' health; upgrade it")
    return host.health
