"""`apufleet-agent verify`: a user's own program, run under watch, as a job's result."""

import json
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import apufleet_checks
from apufleet import follow_ups, verdicts
from apufleet.errors import InvalidInput
from apufleet.printing.terminal import print_line
from apufleet.v1 import job_pb2
from apufleet.v1.job_pb2 import Job
from apufleet.v1.result_pb2 import VERDICT_ERROR, VERDICT_FAIL, CaseResult, Verdict
from apufleet_agent.reports import harm
from apufleet_agent.runtimes import host_packages
from apufleet_agent.runtimes.fingerprints import fingerprint, host_components
from apufleet_agent.telemetry.sampler import Sampler
from apufleet_checks import lifeline
from apufleet_checks.calls import outcomes
from apufleet_checks.calls.outcomes import Entry

CHECK = "verify"
_SHRINKING_SECONDS = 120
# Only the checks' own package is put on the path, and only until it is imported.
_START = """\
import json, sys
if sys.version_info < (3, 10): sys.exit("apufleet needs Python 3.10 or later")
settings = json.loads(sys.argv[1])
sys.path[:] = [settings["code"], *filter(None, sys.path)]
from apufleet_checks.calls import program
sys.path.remove(settings["code"])
getattr(program, settings["function"])(settings)
"""


def verify(
    python: str,
    command: Sequence[str],
    device: str,
    budget: int | None,
    root: Path,
    quiet: bool,
    repro: Path | None = None,
    allow_reset: bool = False,
) -> Job:
    """Run the program with this process's variables. `quiet` sends its stdout to stderr.

    With `repro`, a script for the first failure goes into that folder.
    """
    job = Job(id=secrets.token_hex(8), state=job_pb2.JOB_STATE_FINISHED, now=True)
    job.spec.MergeFrom(job_pb2.JobSpec(checks=[CHECK], runtime=python, devices=[device]))
    job.created_at.GetCurrentTime()
    began, kernel_log = time.monotonic(), Sampler(root).kernel_log
    logged = kernel_log.read() if repro else None
    with tempfile.TemporaryDirectory(prefix="apufleet-verify-") as directory:
        package = Path(apufleet_checks.__file__).parent
        shutil.copytree(
            package, Path(directory, package.name), ignore=shutil.ignore_patterns("llm")
        )
        (log := Path(directory, "log")).touch()
        settings = {"code": directory, "log": str(log), "command": command, "budget": budget}
        settings["device_type"] = "cuda" if device == "gpu" else "cpu"
        (caught := Path(directory, "caught")).mkdir()
        settings["caught"] = str(caught) if repro else ""
        status = _run(python, settings | {"function": "main"}, quiet)
        noted = [json.loads(line) for line in log.read_text().split("\n")[:-1]]
        stack = next((each for each in noted if isinstance(each, dict)), None)
        entries = [Entry(*each) for each in noted if isinstance(each, list)]
        job.cases.extend(_cases(entries, status, device, imported=stack is not None))
        seconds = time.monotonic() - began
        if repro and job.cases[0].verdict == VERDICT_FAIL:
            settings["message"] = job.cases[0].message
            details = job.cases[0].details
            if harm.logged(logged, kernel_log.read()) and not allow_reset:
                details[follow_ups.REPRO] = follow_ups.HAS_HARMED.format("the program")
            else:
                details.update(_make_script(python, settings, repro))
    for case in job.cases:
        case.check, case.device, case.attempt = CHECK, device, 1
    job.attempts.add(
        number=1,
        outcome=job_pb2.ATTEMPT_OUTCOME_COMPLETED,
        seconds=seconds,
        software=host_packages.read(root),
        fingerprint=fingerprint(host_components(root) | (stack or {})),
    )
    job.ended_at.GetCurrentTime()
    job.tally.CopyFrom(verdicts.tally(case.verdict for case in job.cases))
    job.verdict, job.reason = verdicts.judge(job.cases)
    return job


def _make_script(python: str, settings: Mapping[str, Any], directory: Path) -> dict[str, str]:
    """Return the details for the failing case."""
    print_line("Making a script for the first failure.", err=True)
    (log := Path(settings["log"])).write_text("")
    asked = {"function": "make_script", "directory": str(directory), "seconds": _SHRINKING_SECONDS}
    if status := _run(python, {**settings, **asked}, quiet=True):
        how = "was interrupted" if -status in lifeline.FROM_OUTSIDE else f"ended with {status}"
        return {follow_ups.REPRO: f"there is no script: the making of it {how}"}
    if not (made := json.loads(log.read_text() or "{}")):
        return {follow_ups.REPRO: "there is no script: the call does not fail by itself"}
    follow_ups.write(path := directory / follow_ups.script_name(made["script"]), made["script"])
    found = {follow_ups.REPRO: made["message"], follow_ups.SCRIPT: made["script"]}
    if made["holds_tensors"]:
        found[follow_ups.HOLDS] = "values of your program's tensors; look before you share it"
    return found | {follow_ups.FILES: str(path)}


def _run(python: str, settings: Mapping[str, Any], quiet: bool) -> int:
    command = [python, "-c", _START, json.dumps(settings)]
    try:
        process = subprocess.Popen(command, stdout=sys.stderr if quiet else None)
    except OSError as error:
        raise InvalidInput(f"cannot run {command[0]}: {error.strerror}") from None
    # A terminal sends Ctrl-C to the program too, and that is how a server's run is ended.
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.signal(signal.SIGTERM, lambda *_: process.terminate())
    return process.wait()


def _cases(entries: list[Entry], status: int, device: str, imported: bool) -> Iterator[CaseResult]:
    ending = signal.Signals(-status) if -status in set(signal.Signals) else None
    fate = f"died of {ending.name}" if ending else f"exited with {status}"
    crashed = ending is not None and ending not in lifeline.FROM_OUTSIDE
    if crashed and entries and entries[-1].verdict == "running":
        message = f"{outcomes.CRASHED}{ending and ending.name} in it"
        entries.append(entries[-1]._replace(verdict="fail", message=message))
    found = outcomes.summarise(entries)
    for each in found:
        verdict = Verdict.Value(f"VERDICT_{each.verdict.upper()}")
        yield CaseResult(
            id=f"{CHECK}/{each.name}", verdict=verdict, message=each.message, details=each.details
        )
    problem = ""
    if status and ending != signal.SIGINT:
        problem = f"the program {fate}, so the rest of it was not tested"
    elif not imported:
        problem = "nothing was judged: the program did not import torch"
    elif not outcomes.count_computed(entries):
        advice = "; for one that runs on the CPU, give --device cpu" * (device == "gpu")
        problem = f"nothing was judged on the {device.upper()}, other than any copies{advice}"
    if problem:
        yield CaseResult(id=f"{CHECK}/program", verdict=VERDICT_ERROR, message=problem)
