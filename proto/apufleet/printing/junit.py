"""Results as JUnit XML, as Jenkins and GitLab read it: a suite for each job."""

from collections import Counter
from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from apufleet.printing import words
from apufleet.printing.cases import details
from apufleet.printing.job_places import JobPlaces
from apufleet.printing.terminal import safe, safe_lines
from apufleet.v1.job_pb2 import JOB_STATE_FINISHED, Job
from apufleet.v1.result_pb2 import (
    VERDICT_ERROR,
    VERDICT_FAIL,
    VERDICT_PASS,
    VERDICT_SKIP,
    VERDICT_WARN,
    CaseResult,
)

_TAGS = {VERDICT_PASS: "", VERDICT_WARN: "", VERDICT_FAIL: "failure", VERDICT_SKIP: "skipped"}


def report(jobs: Sequence[Job]) -> str:
    """In ASCII. Characters that XML forbids are spelt out, as they are on a terminal."""
    root = Element("testsuites", name="apufleet")
    places = list(map(JobPlaces(jobs).of, jobs))
    jobs_in = Counter(places)
    for job, place in zip(jobs, places, strict=True):
        # CI follows a test by its name, so the job's id is there only to tell two apart.
        name = f"{place}-{job.id}" if jobs_in[place] > 1 else place
        root.append(_suite(job, safe(name) or "apufleet"))
    _count(root)
    # Jenkins's schema has no such attribute at the top.
    del root.attrib["skipped"]
    indent(root)
    body = tostring(root, encoding="us-ascii", xml_declaration=False).decode()
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{body}\n'


def _suite(job: Job, name: str) -> Element:
    suite = Element("testsuite", name=name, hostname=safe(job.host))
    if job.HasField("created_at"):
        suite.set("timestamp", job.created_at.ToDatetime().isoformat(timespec="seconds"))
    stack = words.fingerprint(job)
    facts = {
        "job": job.id,
        "state": words.state(job),
        "verdict": words.verdict(job.verdict).text,
        "runtime": job.spec.runtime,
        "seed": str(job.spec.seed) if job.spec.HasField("seed") else "",
        "fingerprint": stack.digest,
        **{f"fingerprint.{key}": value for key, value in sorted(stack.components.items())},
    }
    properties = SubElement(suite, "properties")
    for key, value in facts.items():
        if value:
            SubElement(properties, "property", name=safe(key), value=safe(value))
    suite.extend(_testcase(case, name) for case in [*job.cases, *_shortfall(job)])
    if events := [event for attempt in job.attempts for event in attempt.kernel_events]:
        SubElement(suite, "system-err").text = "\n".join(map(words.event, events))
    _count(suite)
    return suite


def _shortfall(job: Job) -> list[CaseResult]:
    """A case for the job itself, where its own cases would make it look better than it is."""
    unexplained = job.verdict in (VERDICT_FAIL, VERDICT_ERROR) and not any(
        case.verdict == job.verdict for case in job.cases
    )
    if job.state == JOB_STATE_FINISHED and job.cases and not unexplained:
        return []
    state = words.state(job) + ("" if job.attempts else ", and never ran")
    verdict = job.verdict if unexplained else VERDICT_ERROR
    message = ": ".join(filter(None, [state, job.reason]))
    return [CaseResult(check="job", id="job", verdict=verdict, message=message)]


def _testcase(case: CaseResult, suite: str) -> Element:
    element = Element(
        "testcase",
        classname=f"{suite}.{safe(case.check)}",
        name=safe(case.id + words.place(case)),
        time=f"{case.seconds:.3f}",
    )
    lead = "warning: " if case.verdict == VERDICT_WARN else ""
    parts = [lead + case.message, words.measured(case.measurements)]
    parts += [f"{key}: {value}" for key, value in details(case)]
    story = "\n".join(line for part in parts if part for line in safe_lines(part))
    tag = _TAGS.get(case.verdict, "error")
    if tag:
        outcome = SubElement(element, tag, message=safe_lines(case.message)[0])
        outcome.text = story
        if tag != "skipped":
            outcome.set("type", words.verdict(case.verdict).text or "unknown")
    elif story:
        SubElement(element, "system-out").text = story
    return element


def _count(element: Element) -> None:
    cases = list(element.iter("testcase"))
    element.set("tests", str(len(cases)))
    for attribute, tag in {"failures": "failure", "errors": "error", "skipped": "skipped"}.items():
        element.set(attribute, str(len(list(element.iter(tag)))))
    element.set("time", f"{sum(float(case.attrib['time']) for case in cases):.3f}")
