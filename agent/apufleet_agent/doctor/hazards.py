"""Whether a stack is one that the doctor's rules know to hang the GPU."""

import contextlib
from collections.abc import Mapping

from apufleet_agent.doctor.evaluation import GPU_RULES, RUNTIME_RULES
from apufleet_agent.doctor.facts import Facts, Stack, Unknown
from apufleet_agent.doctor.host_facts import read_host
from apufleet_agent.doctor.rules import storable
from apufleet_agent.telemetry.sampler import Sampler


def known_to_hang(sampler: Sampler, components: Mapping[str, str]) -> str:
    """Return the evidence that a stack hangs, or "". `components` are of its fingerprint."""
    host = read_host(sampler, programs=False)
    seen = []
    for gpu in host.sample.gpus:
        facts = Facts(host, gpu, Stack(components, {}, None))
        for rule in (*GPU_RULES, *RUNTIME_RULES):
            with contextlib.suppress(Unknown):
                if rule.hangs and rule.hangs(facts) and (evidence := rule.test(facts)):
                    seen.append(evidence)
    return storable("; ".join(dict.fromkeys(seen)))
