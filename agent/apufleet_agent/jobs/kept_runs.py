"""The results that `run` keeps, a file for each job, with which it compares the next."""

import contextlib
import gzip
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

import msgspec
from google.protobuf.message import DecodeError

from apufleet import stacks
from apufleet.errors import Unavailable
from apufleet.policy import comparison, earlier_runs
from apufleet.policy.earlier_runs import Run
from apufleet.state_dirs import write_atomically
from apufleet.v1.check_pb2 import Catalogue
from apufleet.v1.job_pb2 import Attempt, Job
from apufleet.v1.result_pb2 import VERDICT_ERROR, VERDICT_FAIL, CaseResult
from apufleet_agent.config.origins import Origin
from apufleet_agent.health import run_record
from apufleet_agent.health.run_record import EndedRun, RunRecord

# A run of the default suites takes under 100 KiB.
MAX_RUNS = 40
MAX_BYTES = 16 << 20
# These are kept first, whatever the older ones are worth.
_LATEST = 5
# Numbers, since a clock can be set back.
_NAME = re.compile(r"([0-9]{1,18})-\w+\.run")


class _Stored(msgspec.Struct):
    origin: Origin
    job: bytes


def keep(state_dir: Path, ended: EndedRun) -> list[str]:
    """Compare a job with the earlier ones, keep it, and count it towards the host's health.

    It fills in the job's `since_last_run`, and returns any problems as sentences.
    """
    runs, problems = run_record.folder(state_dir), list[str]()
    run = _run(_essentials(ended.job), ended.origin, ended.catalogue)
    with contextlib.ExitStack() as stack:
        refusal = None
        try:
            stack.enter_context(run_record.locked(runs))
        except OSError as error:
            refusal = error
        # A directory that cannot be written may still have runs to compare with.
        earlier = dict(_read_all(runs, ended.catalogue, problems))
        if run.job.cases:
            ended.job.since_last_run.CopyFrom(earlier_runs.compare(run, list(earlier)))
        counted = False
        try:
            if refusal:
                raise refusal
            _count(runs, ended, problems)
            counted = True
            if run.job.cases:
                _add(runs, run, ended.origin, earlier)
        except OSError as error:
            lost = "for later comparisons" if counted else "for later comparisons or for `health`"
            problems.append(f"This run is not kept {lost}: {runs}: {error.strerror}")
            if not counted and ended.job.verdict in (VERDICT_FAIL, VERDICT_ERROR):
                run_record.discard(runs)
    return problems


def slower(
    state_dir: Path, job: Job, origin: Origin, catalogue: Catalogue, problems: list[str]
) -> list[CaseResult]:
    """List the timings that `keep` would call slower than before, in brief."""
    earlier = [run for run, _ in _read_all(run_record.folder(state_dir), catalogue, problems)]
    run = _run(_essentials(job), origin, catalogue)
    return earlier_runs.slower(earlier_runs.compare(run, earlier))


def _run(job: Job, origin: Origin, catalogue: Catalogue) -> Run:
    return Run(job, origin.key, origin.family, origin.source, catalogue)


def _essentials(job: Job) -> Job:
    return Job(
        id=job.id,
        spec=job.spec,
        ended_at=job.ended_at,
        attempts=[Attempt(fingerprint=stacks.of_job(job))],
        cases=map(comparison.essentials, job.cases),
    )


def _files(runs: Path) -> list[tuple[int, Path]]:
    """List the kept runs with their numbers, the latest first."""
    matches = ((_NAME.fullmatch(path.name), path) for path in runs.iterdir())
    return sorted(((int(match[1]), path) for match, path in matches if match), reverse=True)


def _read_all(runs: Path, catalogue: Catalogue, problems: list[str]) -> Iterator[tuple[Run, Path]]:
    """Yield the runs that can be read, the latest first, and remove those that are damaged."""
    try:
        files = _files(runs)
    except OSError:
        # Writing there fails too, and that is reported.
        return
    unusable = []
    for _, path in files:
        try:
            stored = msgspec.msgpack.decode(zlib.decompress(path.read_bytes(), 31), type=_Stored)
            yield _run(Job.FromString(stored.job), stored.origin, catalogue), path
        except OSError as error:
            unusable.append(f"{path}: {error.strerror}")
        except (zlib.error, ValueError, DecodeError):
            unusable.append(f"{path} is damaged")
            with contextlib.suppress(OSError):
                path.unlink()
    if unusable:
        more = f" (and {len(unusable) - 1} more)" * (len(unusable) > 1)
        problems.append(f"An earlier run is left out of the comparison: {unusable[0]}{more}")


def _count(runs: Path, ended: EndedRun, problems: list[str]) -> None:
    try:
        record = run_record.load(runs)
    except Unavailable as error:
        record = None
        problems.append(f"`health` starts afresh, without any earlier failure: {error}")
    run_record.save(runs, run_record.after(record or RunRecord(()), ended))


def _add(runs: Path, run: Run, origin: Origin, earlier: dict[Run, Path]) -> None:
    number = 1 + max((number for number, _ in _files(runs)), default=0)
    content = msgspec.msgpack.encode(_Stored(origin, run.job.SerializeToString()))
    path = runs / f"{number:06}-{run.job.id}.run"
    write_atomically(path, gzip.compress(content, compresslevel=3), mode=0o600)
    paths = {run: path, **earlier}
    latest = list(paths)[:_LATEST]
    room, kept = MAX_BYTES, set[Path]()
    for each in dict.fromkeys([*latest, *earlier_runs.by_worth(list(paths))]):
        if len(kept) < MAX_RUNS and (size := paths[each].stat().st_size) <= room:
            kept.add(paths[each])
            room -= size
    for each_path in set(paths.values()) - kept:
        each_path.unlink(missing_ok=True)
