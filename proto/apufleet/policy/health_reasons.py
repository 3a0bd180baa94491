"""The wording of the reasons for a host's health, and the commands that clear them."""

import math
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence

from apufleet.specs import DEFAULT_TIMEOUT, timeout_seconds
from apufleet.v1.health_pb2 import HEALTH_FAILING, HEALTH_UNTESTED, Health, HealthReason
from apufleet.v1.job_pb2 import JobSpec
from apufleet.v1.standing_pb2 import Cases, Run, Standing

# The kinds of kernel event after which the driver has given up.
FINAL_FAULTS = ("reset_failed", "wedged", "resume_failed")
_CASES_LISTED = 3
_QUARANTINE = re.compile(r"quarantine ([0-9a-f]+)\)")


def of_cases(
    health: Health.ValueType,
    kind: str,
    what: str,
    standing: Standing,
    cases: Sequence[Cases],
    command: str,
) -> HealthReason:
    """Make a reason about some cases of a check. `what` follows its name, such as "fails"."""
    # The newest lead, and a group has a message only for its first case.
    lead = next((group for group in reversed(cases) if group.message), cases[-1])
    count = sum(len(group.ids) for group in cases)
    first = (case_id for group in (lead, *cases) for case_id in group.ids[:_CASES_LISTED])
    more = f" (and {count - 1:,} more case{'s' * (count > 2)})" if count > 1 else ""
    reason = HealthReason(
        health=health,
        kind=kind,
        cause=f"{standing.check} {what} {where(standing.runtime, standing.variant)}",
        detail=": ".join(filter(None, [f"{lead.ids[0]} on {lead.device}", lead.message])) + more,
        command=command,
        runtime=standing.runtime,
        checks=[standing.check],
        cases=list(dict.fromkeys(first))[:_CASES_LISTED],
        case_count=count,
    )
    return dated(reason, lead.run)


def fault(host: str, kind: str, pci: str, message: str) -> HealthReason:
    """Make the reason for a GPU that has not recovered from a kernel event."""
    return HealthReason(
        health=HEALTH_FAILING,
        kind="fault",
        cause="the GPU has not recovered from a fault, and may need a reboot",
        detail=f"{kind} on {pci or 'a GPU'}: {message}",
        command=submit(host, ["quick", "--device", "gpu"]),
    )


def gpu_gone(host: str, runtime: str) -> HealthReason:
    """Make the reason for a runtime that has come to use the CPU without anyone's asking."""
    return HealthReason(
        health=HEALTH_UNTESTED,
        kind="not_run",
        cause=f"the GPU has gone, so runtime {runtime} would use the CPU",
        detail="if it was taken out on purpose, give the agent --device cpu "
        "(and upgrade it, if it is 0.1.0)",
        command=submit(host, ["quick", "--runtime", runtime, "--device", "gpu"]),
        runtime=runtime,
    )


def dated(reason: HealthReason, run: Run) -> HealthReason:
    reason.job_id = run.job_id
    if run.time > 0:
        reason.time.FromMilliseconds(round(run.time * 1000))
    return reason


def where(runtime: str, variant: str = "") -> str:
    return f"in runtime {runtime}" + (f" with {variant}" if variant else "")


def submit(host: str, arguments: Iterable[str]) -> str:
    # An agent that has never run has saved no name.
    return shlex.join(
        ["apufleet", "submit", *arguments, "--host", host or "HOST", "--now", "--wait"]
    )


def arguments_of(command: str) -> list[str]:
    """List what a command from `submit` says to run, without where: its host and runtime."""
    words = shlex.split(command)
    words = words[words.index("submit") + 1 : -len(["--host", "HOST", "--now", "--wait"])]
    at = words.index("--runtime") if "--runtime" in words else len(words)
    return words[:at] + words[at + 2 :]


def options(runtime: str, device: str, variant: str, params: Mapping[str, str]) -> list[str]:
    """List the options of `apufleet submit` that choose these. The default device may be empty."""
    found = ["--runtime", runtime]
    found += ["--device", device] if device else []
    found += ["--variant", variant] if variant else []
    return found + [word for key in sorted(params) for word in ("--param", f"{key}={params[key]}")]


def judging_options(spec: JobSpec) -> list[str]:
    """List the options that ask more of a job's cases than the defaults, or give them more time."""
    found = ["--strict"] * spec.strict
    if (seconds := timeout_seconds(spec)) > DEFAULT_TIMEOUT:
        found += ["--timeout", f"{math.ceil(seconds)}s"]
    return found


def lifting(quarantined: Iterable[Cases], command: str) -> str:
    """Put the clearing of these cases' quarantines before a command, where their ids are known."""
    ids = [match[1] for group in quarantined if (match := _QUARANTINE.search(group.message))]
    return (
        f"apufleet quarantine clear {' '.join(dict.fromkeys(ids))}; {command}" if ids else command
    )
