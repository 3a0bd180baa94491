"""A host's health as a monitoring plugin's one line, and as JSON."""

import json
from collections import Counter

from apufleet.policy.health import name_of
from apufleet.printing.terminal import safe
from apufleet_agent.health.assessment import State, Status

# NRPE 2 passes on 1,024 bytes, and the perfdata must fit as well.
_MAX_TEXT = 700
_LEAST_FIRST = 120


def as_line(status: Status, now: float) -> str:
    command = status.problems[0].command if status.problems else ""
    room = max(_MAX_TEXT - len(f"...; to clear it: {command}; {status.remark}"), _LEAST_FIRST)
    # A bar would start the perfdata.
    text = safe(_summary(status, room)).replace("|", "/").encode()
    shown = text[:_MAX_TEXT].decode(errors="ignore") + ("..." if len(text) > _MAX_TEXT else "")
    data = [f"{name}={value};;;0" for name, value in _counts(status).items()]
    if status.checks:
        data.append(f"oldest={max(round(now - min(c.time for c in status.checks)), 0)}s;;;0")
    return f"APUFLEET {status.state.name} - {shown} | {' '.join(data)}"


def as_json(status: Status) -> str:
    problems = [each._asdict() | {"state": each.state.name.lower()} for each in status.problems]
    keys = ("check", "runtime", "device", "verdict", "time", "job_id", "failing", "quarantined")
    document = {
        "state": status.state.name.lower(),
        "code": status.state.value,
        "health": name_of(status.health),
        "summary": _summary(status),
        "problems": problems,
        "checks": [
            {key: getattr(each, key) for key in keys} | {"shared": each.is_shared}
            for each in status.checks
        ],
    }
    return json.dumps(document, indent=2, default=sorted)


def _summary(status: Status, first_length: int | None = None) -> str:
    """`first_length` cuts the first problem's text short, to leave room for its command."""
    texts = [each.text for each in status.problems]
    if status.state == State.OK:
        passed = {each.check for each in status.checks if each.verdict in ("pass", "warn")}
        texts[:0] = ["passed " + ", ".join(sorted(passed)), status.remark]
    elif command := status.problems[0].command:
        first = texts[0][:first_length]
        first += "..." * (first != texts[0])
        texts[:1] = [first, f"to clear it: {command}", status.remark]
    else:
        texts.insert(1, status.remark)
    return "; ".join(filter(None, texts))


def _counts(status: Status) -> dict[str, int]:
    kinds = Counter(each.kind for each in status.problems)
    return {
        "passed": sum(each.verdict == "pass" for each in status.checks),
        "failed": kinds["own_failure"] + kinds["new_failure"],
        "shared": kinds["shared_failure"],
        "untested": kinds["untested"] + kinds["quarantined"],
        "stale": kinds["stale"],
        "faults": kinds["fault"] + kinds["stuck_worker"],
    }
