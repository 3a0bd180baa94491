"""Rules on this boot's kernel log.

They are no cases of `probe`: a job that passes is what ends a fault, and it could never pass.
"""

from collections.abc import Sequence
from typing import NamedTuple

from apufleet.v1.result_pb2 import VERDICT_FAIL, VERDICT_WARN
from apufleet_agent.doctor.facts import Unknown
from apufleet_agent.doctor.rules import Table

_SOURCE = "https://docs.kernel.org/gpu/drm-uapi.html#device-reset"


class LogFacts(NamedTuple):
    # Each in words: what the GPU has not recovered from, and the boot's other incidents.
    faults: Sequence[str]
    incidents: Sequence[str]
    # Why the log cannot be read. A running agent may know of faults all the same.
    blind: str


RULES = Table[LogFacts]()


@RULES.rule(
    "gpu-fault",
    VERDICT_FAIL,
    when="The GPU has had a fault in this boot, and has not recovered",
    fix="Reboot. If the GPU does not come back, turn the machine off and on. If it happens again, "
    "deal with any other problem here, and then try a newer kernel and linux-firmware.",
    source=_SOURCE,
)
def _fault(log: LogFacts) -> str | None:
    if log.blind and not log.faults:
        raise Unknown(log.blind)
    return "; ".join(log.faults) or None


@RULES.rule(
    "gpu-incidents",
    VERDICT_WARN,
    when="The kernel has logged another GPU incident in this boot",
    fix="Work that was running then may have failed or given wrong results. A page fault of one "
    "program is often its own bug, and a lack of memory calls for a smaller model or context. "
    "To test the GPU, run: apufleet-agent run quick",
    source=_SOURCE,
)
def _incidents(log: LogFacts) -> str | None:
    if log.blind:
        raise Unknown(log.blind)
    return "; ".join(log.incidents) or None
