"""Where each of several jobs runs, in words that tell two of one host apart."""

from collections import defaultdict
from collections.abc import Iterable

from apufleet.v1.job_pb2 import Job


class JobPlaces:
    def __init__(self, jobs: Iterable[Job] = ()) -> None:
        self._runtimes: defaultdict[str, set[str]] = defaultdict(set)
        for job in jobs:
            self.add(job)

    def add(self, job: Job) -> None:
        self._runtimes[job.host].add(job.spec.runtime)

    def of(self, job: Job) -> str:
        """The host, or HOST:RUNTIME if it has jobs in several runtimes."""
        several = len(self._runtimes[job.host]) > 1 and job.spec.runtime
        return f"{job.host}:{job.spec.runtime}" if several else job.host
