"""Following jobs as they change, across lost connections."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from typing import overload

import grpc

from apufleet.client.connection import RETRY_PAUSE
from apufleet.client.jobs import JobCalls
from apufleet.errors import Unavailable
from apufleet.v1 import fleet_pb2 as api
from apufleet.v1.job_pb2 import Job
from apufleet.verdicts import FINAL_STATES

log = logging.getLogger(__name__)


class Watching(JobCalls):
    def watch(
        self, jobs: str | Job | Iterable[str | Job] | None = None, *, timeout: float | None = None
    ) -> Iterator[Job]:
        """Each job as it is now and as it changes, without its cases, until all have ended.

        With no argument it follows every job, for ever. Raises TimeoutError after `timeout`.
        """
        waiting = None if jobs is None else dict.fromkeys(self._ids(jobs))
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
                time.sleep(RETRY_PAUSE)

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
        ids = self._ids(jobs)
        full: dict[str, str] = {}
        for job in self.watch(ids, timeout=timeout):
            full.update(dict.fromkeys(_prefixes(job.id), job.id))
            if on_update:
                on_update(job)
        requests = [api.GetJobRequest(id=full[typed]) for typed in ids]
        ended = [self._call(self._stub.GetJob, each, self._patience).job for each in requests]
        return ended[0] if isinstance(jobs, str | Job) else ended

    def _ids(self, jobs: str | Job | Iterable[str | Job]) -> list[str]:
        return list(map(self._job_id, [jobs] if isinstance(jobs, str | Job) else jobs))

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


def _prefixes(job_id: str) -> list[str]:
    return [job_id[:length] for length in range(1, len(job_id) + 1)]


def _note(waiting: dict[str, None], job: Job) -> None:
    """Strike off a job that has ended. Keep another by its full id, which stays unique."""
    for prefix in _prefixes(job.id):
        waiting.pop(prefix, None)
    if job.state not in FINAL_STATES:
        waiting[job.id] = None
