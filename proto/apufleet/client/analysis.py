"""The calls about what the results show: findings, history, comparisons, stacks and exports."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime

from apufleet.client.connection import Connection
from apufleet.errors import InvalidInput, NotFound, quoted
from apufleet.requests import LAST, Names, Time, listed, numbered, set_moment
from apufleet.v1 import comparison_pb2, finding_pb2
from apufleet.v1.comparison_pb2 import CompareResponse, Result, Stack, Subject
from apufleet.v1.finding_pb2 import Coverage, Finding, FindingKind, FindingState
from apufleet.v1.fleet_pb2 import GetHostRequest
from apufleet.v1.history_pb2 import ListSeriesRequest, Series
from apufleet.v1.job_pb2 import Job

_KINDS = [
    (name.removeprefix("FINDING_KIND_").replace("_", "-"), number)
    for name, number in FindingKind.items()
]
_MAX_POINTS = 1000


class AnalysisCalls(Connection):
    def findings(
        self,
        *,
        host: str = "",
        labels: Mapping[str, str] | None = None,
        states: str | Iterable[str | int] = (),
        kinds: str | Iterable[str | int] = (),
        limit: int | None = None,
    ) -> Iterator[Finding]:
        """Newest first: by default the open and acknowledged. A kind is such as "new-failure"."""
        request = finding_pb2.ListFindingsRequest(
            host=host,
            labels=self._labels(labels),
            states=numbered("state", states, FindingState.items()),
            kinds=numbered("kind", kinds, _KINDS),
            page_size=min(limit or self._page_size, self._page_size),
        )
        pages = self._pages(self._stub.ListFindings, request)
        return itertools.islice((each for page in pages for each in page.findings), limit)

    def coverage(self, host: str = "", *, labels: Mapping[str, str] | None = None) -> Coverage:
        """How much of the timing history can be judged, and so what having no findings is worth."""
        request = finding_pb2.ListFindingsRequest(
            host=host, labels=self._labels(labels), page_size=1
        )
        return self._call(self._stub.ListFindings, request).coverage

    def finding(self, finding: str | Finding) -> Finding:
        """One finding with all its cases."""
        request = finding_pb2.GetFindingRequest(id=_finding_id(finding))
        return self._call(self._stub.GetFinding, request).finding

    def acknowledge_finding(self, finding: str | Finding, note: str = "") -> Finding:
        """Say that someone knows. It still resolves on recovery."""
        request = finding_pb2.AcknowledgeFindingRequest(id=_finding_id(finding), note=note)
        return self._call(self._stub.AcknowledgeFinding, request).finding

    def accept_finding(self, finding: str | Finding, note: str = "") -> Finding:
        """End it, and make the present results the new baseline."""
        request = finding_pb2.AcceptFindingRequest(id=_finding_id(finding), note=note)
        return self._call(self._stub.AcceptFinding, request).finding

    def history(
        self,
        cases: Names = (),
        *,
        host: str = "",
        labels: Mapping[str, str] | None = None,
        runtime: str = "",
        device: str = "",
        points: int = 0,
        limit: int | None = None,
    ) -> Iterator[Series]:
        """The series whose case matches a pattern, each with its latest `points` runs, or 60."""
        if not 0 <= points <= _MAX_POINTS:
            raise InvalidInput(f"points must be from 0 to {_MAX_POINTS}")
        request = ListSeriesRequest(
            host=host,
            labels=self._labels(labels),
            cases=listed(cases),
            runtime=runtime,
            device=device,
            points=points,
            page_size=min(limit or self._page_size, self._page_size),
        )
        pages = self._pages(self._stub.ListSeries, request)
        return itertools.islice((each for page in pages for each in page.series), limit)

    def compare(
        self, before: str | Job | Subject, after: str | Job | Subject, *, cases: Names = ()
    ) -> CompareResponse:
        """Each side is a job, a host, or "HOST:RUNTIME". A host's name beats a job's id."""
        request = comparison_pb2.CompareRequest(
            before=self._subject(before), after=self._subject(after), cases=listed(cases)
        )
        return self._call(self._stub.Compare, request)

    def stacks(
        self, *, labels: Mapping[str, str] | None = None, runtime: str = "", by: Names = ()
    ) -> list[Stack]:
        """Which hosts run what, the most common first. `by` groups by those components alone."""
        request = comparison_pb2.ListStacksRequest(
            labels=labels, runtime=runtime, components=listed(by)
        )
        return list(self._call(self._stub.ListStacks, request).stacks)

    def results(
        self,
        cases: Names = (),
        *,
        host: str = "",
        labels: Mapping[str, str] | None = None,
        job: str | Job = "",
        since: datetime | Time | None = None,
    ) -> Iterator[Result]:
        """Stored results with their context, oldest first. `since` is as for `events`."""
        request = comparison_pb2.ListResultsRequest(
            host=host,
            labels=self._labels(labels),
            job_id=self._job_id(job, host, labels),
            cases=listed(cases),
            page_size=self._page_size,
        )
        if since is not None:
            set_moment(request.since, since)
        pages = self._pages(self._stub.ListResults, request)
        return (result for page in pages for result in page.results)

    def _subject(self, side: str | Job | Subject) -> Subject:
        if not isinstance(side, str):
            return Subject(job_id=side.id) if isinstance(side, Job) else side
        host, colon, runtime = side.strip().partition(":")
        if not host:
            raise InvalidInput(f"{quoted(side)} is not a job's id, a host or HOST:RUNTIME")
        if not colon and re.fullmatch(f"[0-9a-f]{{1,16}}|{LAST}", host.lower()):
            try:
                self._call(self._stub.GetHost, GetHostRequest(name=host))
            except NotFound:
                return Subject(job_id=self._job_id(host))
        return Subject(host=host, runtime=runtime)


def _finding_id(finding: str | Finding) -> str:
    return finding if isinstance(finding, str) else finding.id
