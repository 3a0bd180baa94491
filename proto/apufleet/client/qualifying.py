"""Qualifying a stack: rounds of ordinary jobs, until the rule has its answer."""

import hashlib
import itertools
import secrets
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Unpack

from apufleet import case_ids, specs, stacks
from apufleet.client.watching import Watching
from apufleet.errors import Conflict, InvalidInput, NotFound, unknown
from apufleet.names import check_name, matching_hosts
from apufleet.policy import qualification, slowdowns
from apufleet.policy.check_runs import covers
from apufleet.policy.qualification import Sides
from apufleet.requests import Names, SpecFields, Time, build_spec, listed
from apufleet.v1.check_pb2 import Catalogue
from apufleet.v1.comparison_pb2 import Subject
from apufleet.v1.host_pb2 import Fingerprint, Host
from apufleet.v1.job_pb2 import (
    JOB_STATE_CANCELLED,
    JOB_STATE_EXPIRED,
    JOB_STATE_FINISHED,
    Job,
    JobSpec,
)
from apufleet.v1.qualification_pb2 import Qualification

DEFAULT_CHECKS = ("correctness", "benchmark")
DEFAULT_ROUNDS = 12
# How long each job may wait for its host.
_DEADLINE, _DEADLINE_NOW = "24h", "15m"
# For a last build: how many of a host's jobs are looked at, and how many repeats of one are read.
_JOBS_SEARCHED, _REPEATS_READ = 2000, 8


def new_id() -> str:
    return secrets.token_hex(4)


class Qualifying(Watching):
    def qualify(
        self,
        candidate: str = "",
        *,
        against: str = "",
        last_build: bool = False,
        hosts: Names = (),
        labels: Mapping[str, str] | None = None,
        all: bool = False,
        checks: Names = DEFAULT_CHECKS,
        now: bool = False,
        max_slowdown: float = slowdowns.DEFAULT_LIMIT,
        rounds: int = DEFAULT_ROUNDS,
        deadline: Time | None = None,
        id: str = "",
        on_update: Callable[[Job], object] | None = None,
        **fields: Unpack[SpecFields],
    ) -> Qualification:
        """Compare a runtime with each host's default one, with `against`, or with its `last_build`.

        It returns when it has an answer. With the `id` and the arguments of a call that was
        interrupted, it takes that one's jobs up. `fields` are as for `submit`.
        """
        slowdowns.check_limit(max_slowdown)
        if rounds < 1:
            raise InvalidInput("there must be at least one round")
        if (last_build and against) or not (last_build or candidate):
            raise InvalidInput("name a candidate runtime, or compare with the last build instead")
        id = check_name("qualification", id or new_id())
        spec = build_spec(checks, fields)
        if not (has_seed := spec.HasField("seed")):
            spec.seed = int.from_bytes(hashlib.sha256(id.encode()).digest()[:3])
        chosen = self._chosen(listed(hosts), labels, all)
        every = _sides(chosen, candidate, against, last_build)
        taking = [each for each in every if not each.problem]
        work = {each.after.host: spec for each in taking}
        by_name, builds = {host.name: host for host in chosen}, {}
        for sides in taking:
            host, compared = by_name[sides.after.host], (sides.before.runtime, sides.after.runtime)
            builds[host.name] = [
                _build(it.fingerprint) for it in host.runtimes if it.name in compared
            ]
            if last_build:
                work[host.name] = self._recall(sides, host, spec, has_seed)
        patience = deadline or (_DEADLINE_NOW if now else _DEADLINE)
        for number in range(1, rounds + 1):
            if not (taking := [it for it in taking if it.after.host in work and not it.problem]):
                break
            # Each side goes first in turn, so that heat and drift fall on both alike.
            for is_candidate in [True] if last_build else [bool(number % 2), not number % 2]:
                # The jobs of other builds, or of a later round with other cases, are not taken up.
                names = {
                    name: f"qualify-{id}-{number}-{'ab'[is_candidate]}-"
                    + _digest([name, builds[name], list(own.cases) * (number > 1)])
                    for name, own in work.items()
                }
                self._run_side(taking, is_candidate, work, names, now, patience, on_update)
            for sides in taking if number == 1 and not last_build else ():
                name = sides.after.host
                for is_candidate, seed, ids in list(qualification.unshared_seeds(sides)):
                    own = specs.narrowed(work[name], ids)
                    own.seed = seed
                    request = f"qualify-{id}-{'ab'[is_candidate]}-{seed}-"
                    request += _digest([name, builds[name], ids])
                    self._run_side(
                        [sides],
                        is_candidate,
                        {name: own},
                        {name: request},
                        now,
                        patience,
                        on_update,
                    )
            work = {
                sides.after.host: specs.narrowed(
                    work[sides.after.host], [it.case_id for it in left]
                )
                for sides in taking
                if (left := qualification.unsettled(sides, max_slowdown))
            }
        found = qualification.judge(every, max_slowdown)
        found.id = id
        return found

    def _chosen(
        self, names: Sequence[str], labels: Mapping[str, str] | None, all: bool
    ) -> list[Host]:
        if sum(map(bool, (names, labels, all))) != 1:
            raise InvalidInput("choose the hosts in exactly one way: by name, by label, or all")
        found = {host.name: host for host in self.hosts(labels=labels)}
        if not found:
            raise NotFound("no host has those labels" if labels else "there are no hosts")
        return [found[name] for name in (matching_hosts(names, found) if names else found)]

    def _run_side(
        self,
        taking: Sequence[Sides],
        is_candidate: bool,
        work: Mapping[str, JobSpec],
        request_ids: Mapping[str, str],
        now: bool,
        deadline: Time,
        on_update: Callable[[Job], object] | None,
    ) -> None:
        """Run one job on each host. A repeat of a request gets the job that it made before."""
        queued = {}
        for sides in taking:
            # One that has not run the other side would only wait as long again.
            earlier = (*sides.before_jobs[-1:], *sides.after_jobs[-1:])
            if any(job.state != JOB_STATE_FINISHED for job in earlier):
                continue
            subject, spec = sides.after if is_candidate else sides.before, JobSpec()
            spec.CopyFrom(work[subject.host])
            spec.runtime = subject.runtime
            job = self._take_up(spec, subject.host, request_ids[subject.host], now, deadline)
            queued[job.id] = sides.after_jobs if is_candidate else sides.before_jobs
        for job in self.wait(list(queued), on_update=on_update) if queued else ():
            queued[job.id].append(job)

    def _take_up(self, spec: JobSpec, host: str, request_id: str, now: bool, deadline: Time) -> Job:
        """Return the job of this request, or a new one in place of one that never finished."""
        for tries in itertools.count():
            try:
                [job] = self.submit(
                    spec, hosts=host, now=now, deadline=deadline, request_id=f"{request_id}-{tries}"
                )
            except Conflict:
                raise Conflict(
                    "a qualification with this id had other options; give the same, or a new id"
                ) from None
            if job.state not in (JOB_STATE_EXPIRED, JOB_STATE_CANCELLED):
                break
        return job

    def _recall(self, sides: Sides, host: Host, spec: JobSpec, has_seed: bool) -> JobSpec:
        """Take the stored jobs of a runtime's last build for the reference. Return what to run."""
        runtime = specs.find_runtime(sides.after.runtime, host.runtimes)
        asked = JobSpec()
        asked.CopyFrom(spec)
        asked.runtime, sides.build = runtime.name, stacks.build_of(runtime.fingerprint.components)
        catalogue = self.checks(host.name)
        steps = specs.steps(specs.resolve(asked, catalogue, host.runtimes), catalogue)
        # An update in several steps leaves builds between, on which little has run.
        for jobs in self._earlier_builds(host.name, asked, _build(runtime.fingerprint)):
            served = [(job, _served(job, steps, catalogue)) for job in jobs]
            whole = [own for job, own in served if job.spec.cases in ([], spec.cases)]
            if all(any(step in own for own in whole) for step in steps):
                break
        else:
            sides.problem = (
                f"runtime {runtime.name} has not run all these checks on an earlier build"
            )
            return asked
        for job, own in (each for each in reversed(served) if each[1]):
            read = self.job(job)
            wanted = [
                case
                for case in read.cases
                if case_ids.matches(case.id, spec.cases)
                if any(it.check == case.check and covers(it.device, case.device) for it in own)
            ]
            # A crash at exit is the stack's, whichever check ran last.
            wanted += [it for it in read.cases if qualification.is_exit(it) and it not in wanted]
            sides.before_jobs.append(
                Job(id=job.id, state=job.state, spec=job.spec, cases=wanted, attempts=read.attempts)
            )
        if not has_seed:
            asked.seed = max(sides.before_jobs, key=lambda job: len(job.cases)).spec.seed
        return asked

    def _earlier_builds(self, host: str, asked: JobSpec, present: str) -> Iterable[list[Job]]:
        """Return each build's plain, finished jobs, without results. Both come newest first."""
        builds: dict[str, str] = {"": ""}
        found, repeats = defaultdict(list), Counter[str]()
        for job in self.jobs(host=host, states="finished", limit=_JOBS_SEARCHED):
            spec, digest = job.spec, stacks.of_job(job).digest
            is_plain = not (spec.env or spec.variants or spec.HasField("follow_up"))
            if not (is_plain and spec.runtime == asked.runtime and spec.params == asked.params):
                continue
            if digest not in builds:
                builds[digest] = _build(stacks.of_job(self.job(job)))
            repeats[kind := str([builds[digest], spec.checks, spec.cases, spec.devices])] += 1
            if builds[digest] not in ("", present) and repeats[kind] <= _REPEATS_READ:
                found[builds[digest]].append(job)
        return found.values()


def _served(job: Job, steps: Sequence[specs.Step], catalogue: Catalogue) -> list[specs.Step]:
    """Return those of the steps for which a stored job has results."""
    try:
        ran = specs.steps(job.spec, catalogue)
    except InvalidInput:
        # It had a check that the host has no more.
        return []
    alike = {(each.check, each.device, each.brief) for each in ran}
    return [each for each in steps if (each.check, each.device, each.brief) in alike]


def _build(stack: Fingerprint) -> str:
    """A build, with the machine's own firmware, which its owner updates too."""
    own = sorted(item for item in stack.components.items() if item[0].endswith("bios"))
    return f"{stacks.build_of(stack.components)}{own}" if stack.components else ""


def _digest(parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def _sides(hosts: Sequence[Host], candidate: str, against: str, last_build: bool) -> list[Sides]:
    """Raise InvalidInput for a mistake that would leave no host to compare on."""
    names = {runtime.name for host in hosts for runtime in host.runtimes}
    for name in {candidate, against} - names - {""}:
        raise InvalidInput(unknown("runtime", name, names))
    found = [_of_host(host, candidate, against, last_build) for host in hosts]
    if all(each.problem for each in found):
        raise InvalidInput(f"{found[0].after.host}: {found[0].problem}")
    return found


def _of_host(host: Host, candidate: str, against: str, last_build: bool) -> Sides:
    own = {runtime.name: runtime for runtime in host.runtimes}
    in_use = [name for name, each in own.items() if not each.trial]
    if not candidate and in_use[1:]:
        raise InvalidInput(
            f"{host.name} has the runtimes {', '.join(in_use)}, and an update may have changed any "
            "of them; qualify each by its name"
        )
    candidate = candidate or next(iter(own), "")
    provides = own[candidate].provides if candidate in own else None
    # A host's default runtime may provide something else.
    usual = (name for name, each in own.items() if each.provides == provides and not each.trial)
    reference = candidate if last_build else against or next(usual, "")
    sides = Sides(
        Subject(host=host.name, runtime=reference), Subject(host=host.name, runtime=candidate)
    )
    if candidate not in own or (against and against not in own):
        sides.problem = f"it has no runtime {against if candidate in own else candidate}"
    elif not last_build and reference in ("", candidate):
        sides.problem = (
            f"it has no other runtime to compare {candidate} with; name one to go against"
        )
    return sides
