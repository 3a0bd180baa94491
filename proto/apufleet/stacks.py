"""How two software stacks differ."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence

from apufleet.v1.history_pb2 import StackChange
from apufleet.v1.host_pb2 import Fingerprint
from apufleet.v1.job_pb2 import Job

# What people upgrade on purpose comes first; firmware and parameters tend to come along with it.
_TELLING = (
    *("kernel", "rocm", "hip", "mesa", "amdvlk", "torch", "llama.cpp", "ollama", "server"),
    *("vulkan.driver", "llama.cpp.backend", "amdgpu.version", "bios", "power_profile"),
)
# These tell machines apart, and not the software on them.
_OF_MACHINE = re.compile(
    r"(gpu\d+\.)?(bios|vbios|board.*|memory\..*|compute_units|power_profile|performance_level"
    r"|param\.(amd)?ttm\..*)"
)


def of_job(job: Job) -> Fingerprint:
    """Return the stack of the cases that count. A lost attempt may have recorded none."""
    recorded = (attempt.fingerprint for attempt in reversed(job.attempts))
    return next((each for each in recorded if each.digest), Fingerprint())


def build_of(components: Mapping[str, str]) -> str:
    """A short name for the software in a stack, the same on every machine that runs it."""
    software = sorted(item for item in components.items() if not _OF_MACHINE.fullmatch(item[0]))
    return hashlib.sha256(json.dumps(software).encode()).hexdigest()[:8] if software else ""


def differences(before: Mapping[str, str], after: Mapping[str, str]) -> list[StackChange]:
    """The most telling first."""
    names = [name for name in before.keys() | after.keys() if before.get(name) != after.get(name)]
    rank = {name: place for place, name in enumerate(_TELLING)}
    return [
        StackChange(component=name, before=before.get(name, ""), after=after.get(name, ""))
        for name in sorted(names, key=lambda name: (rank.get(name, len(rank)), name))
    ]


def describe(changes: Sequence[StackChange], shown: int = 3) -> str:
    """Such as "kernel 6.17.4 -> 6.18.1, torch 2.9.0 -> 2.10.0 and 2 more changes"."""
    text = ", ".join(
        f"{each.component} {each.before or '(none)'} -> {each.after or '(none)'}"
        for each in changes[:shown]
    )
    more = len(changes) - shown
    return f"{text} and {more} more change{'s' * (more > 1)}" if more > 0 else text
