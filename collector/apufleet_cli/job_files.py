"""Jobs from the JSON files that `run`, `show` and `submit --wait` write."""

import json
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from google.protobuf import json_format

from apufleet.errors import InvalidInput, unknown
from apufleet.policy import comparison
from apufleet.policy.comparison import Side
from apufleet.printing import words
from apufleet.printing.terminal import safe
from apufleet.v1.job_pb2 import JOB_STATE_FINISHED, Job
from apufleet.v1.result_pb2 import VERDICT_ERROR

_WANTED = "the JSON of `apufleet-agent run --output FILE.json` or `apufleet show JOB --json`"
_OTHER_FORMS = {b"<": "XML", b"#": "Markdown"}


def which_are_files(names: Sequence[str]) -> list[bool]:
    """Tell files from jobs and hosts. A plain word is a file only if the other side is one too."""
    paths = [_split(name)[0] for name in names]
    plainly = ["/" in path or path.lower().endswith(".json") for path in paths]
    if all(sure or os.path.isfile(path) for sure, path in zip(plainly, paths, strict=True)):
        return [True] * len(names)
    return plainly


class Contents(NamedTuple):
    # One for each host and runtime that has results.
    sides: list[Side]
    # The jobs whose results do not tell all, such as cancelled ones.
    incomplete: list[Job]


def read(name: str) -> Contents:
    """Read all the jobs in FILE, or those that FILE:NAME chooses."""
    path, chosen = _split(name)
    jobs = _read_jobs(path)
    if chosen:
        known = {each for job in jobs for each in (job.host, job.spec.runtime)}
        jobs = [job for job in jobs if set(chosen.split(":")) <= {job.host, job.spec.runtime}]
        if not jobs:
            raise InvalidInput(f"{safe(path)}: {safe(unknown('host or runtime', chosen, known))}")
    return contents_of(jobs, safe(path))


def contents_of(jobs: Sequence[Job], name: str) -> Contents:
    by_place: dict[tuple[str, str], list[Job]] = {}
    for job in sorted(jobs, key=lambda job: -job.created_at.seconds):
        if job.cases:
            by_place.setdefault((job.host, job.spec.runtime), []).append(job)
    if by_place:
        sides = [comparison.side_of(by_place[place]) for place in sorted(by_place)]
        return Contents(sides, list(filter(_is_incomplete, jobs)))
    if any(count for job in jobs for _, count in job.tally.ListFields()):
        raise InvalidInput(f"{name} lists jobs without their results; compare takes {_WANTED}")
    why = f"the job is {words.state(jobs[0])}" if jobs else "it is an empty list"
    raise InvalidInput(f"{name} has no results to compare: {why}")


def _is_incomplete(job: Job) -> bool:
    shows_why = any(case.verdict == VERDICT_ERROR for case in job.cases)
    stopped = job.verdict == VERDICT_ERROR and not shows_why
    return job.state != JOB_STATE_FINISHED or not job.cases or stopped


def pair_up(before: list[Side], after: list[Side]) -> Iterator[tuple[Side, Side]]:
    """Remove and pair the sides that belong together, where there is only one way to do so."""
    if len(before) == len(after) == 1:
        yield before.pop(), after.pop()
    take = comparison.take_pairs
    yield from take(before, after, lambda side: (side.subject.host, side.subject.runtime))
    yield from take(before, after, lambda side: side.subject.runtime)


def _split(name: str) -> tuple[str, str]:
    """Split FILE:NAME. A file's own name may have colons, as a time does."""
    colons = [at for at, character in enumerate(name) if character == ":"]
    ends = (at for at in (len(name), *reversed(colons)) if os.path.exists(name[:at]))
    end = next(ends, name.find(".json:") + len(".json") if ".json:" in name else len(name))
    return name[:end], name[end + 1 :]


def _read_jobs(path: str) -> list[Job]:
    name = safe(path)
    try:
        with open(path, "rb") as file:
            content = file.read()
    except OSError as error:
        raise InvalidInput(f"cannot read {name}: {error.strerror}") from None
    if not content.strip():
        raise InvalidInput(f"{name} is empty; a run writes its file only when it ends")
    try:
        document = json.loads(content)
    except json.JSONDecodeError as error:
        raise InvalidInput(f"{name} {_fault(content, error)}; compare takes {_WANTED}") from None
    except (ValueError, RecursionError):
        raise InvalidInput(f"{name} is not JSON text; compare takes {_WANTED}") from None
    entries = document if isinstance(document, list) else [document]
    if not all(isinstance(each, dict) and {"id", "spec"} <= each.keys() for each in entries):
        raise InvalidInput(f"{name} holds no job; compare takes {_WANTED}")
    try:
        # A later release's file may have more fields.
        return [json_format.ParseDict(each, Job(), ignore_unknown_fields=True) for each in entries]
    except (json_format.ParseError, OverflowError, SystemError) as error:
        # protobuf lets the last two through: for a huge integer, and for half a surrogate pair.
        raise InvalidInput(f"{name} holds a damaged job: {safe(str(error)[:300])}") from None


def _fault(content: bytes, error: json.JSONDecodeError) -> str:
    if not error.doc.lstrip().startswith(("{", "[")):
        form = _OTHER_FORMS.get(content.lstrip()[:1])
        return f"is {form}" if form else "is not JSON"
    if error.msg == "Extra data":
        return f"has more after its JSON, from line {error.lineno}"
    if "\n" not in error.doc[error.pos :].rstrip() and not error.doc.rstrip().endswith(("}", "]")):
        return f"is cut off at line {error.lineno}"
    if error.pos >= len(error.doc.rstrip()):
        return f"is cut off at line {error.lineno}"
    return f"is not valid JSON at line {error.lineno}, column {error.colno}"
