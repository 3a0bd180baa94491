"""The doctor's problems as cases of the `probe` check, by which a whole fleet's are seen."""

from collections.abc import Sequence

from apufleet.case_fields import NOT_EXAMINED
from apufleet.case_ids import DOCTOR
from apufleet.specs import Step
from apufleet.v1.result_pb2 import VERDICT_PASS, VERDICT_SKIP, CaseResult, Verdict
from apufleet_agent.doctor import evaluation
from apufleet_agent.doctor.facts import Host, Stack
from apufleet_agent.doctor.rules import Evaluation, storable
from apufleet_checks.catalogue import TORCH
from apufleet_checks.patterns import matches

_NO_FINDINGS, _NOT_EXAMINED = "no-findings", "not-examined"
_RULES = [rule.id for rule in evaluation.HOST_RULES + evaluation.RUNTIME_RULES]


def is_wanted(patterns: Sequence[str]) -> bool:
    return any(matches(DOCTOR + name, patterns) for name in (*_RULES, _NO_FINDINGS, _NOT_EXAMINED))


def _together(of_host: Evaluation, of_runtime: Evaluation) -> Evaluation:
    """Make one of the two. A rule about ROCm has one case, in which the runtime comes first."""
    shared = {rule.id for rule in evaluation.ROCM_RULES}
    unknown = {rule: why for rule, why in of_host.unknown.items() if rule not in shared}
    findings = {finding.id: finding for finding in of_host.findings}
    for finding in of_runtime.findings:
        if also := findings.get(finding.id):
            finding.evidence = storable(f"{finding.evidence}; {also.evidence}")
        findings[finding.id] = finding
    return Evaluation(list(findings.values()), unknown | of_runtime.unknown)


def cases(
    host: Host,
    stack: Stack | None,
    step: Step,
    patterns: Sequence[str],
    finished: Sequence[CaseResult],
    provides: str = TORCH,
) -> list[CaseResult]:
    """Return the doctor's cases that `patterns` select and no earlier attempt reported."""
    evaluated, tried = evaluation.on_host(host), {rule.id for rule in evaluation.HOST_RULES}
    if of_runtime := evaluation.rules_for(provides):
        evaluated = _together(evaluated, evaluation.on_runtime(host, stack, provides))
        tried |= {rule.id for rule in of_runtime}
    if step.device == "cpu":
        evaluated.soften()
    reported = {case.id for case in finished if case.id.startswith(DOCTOR)}
    found: dict[str, CaseResult] = {}

    def add(name: str, verdict: Verdict.ValueType, message: str, **details: str) -> None:
        case = CaseResult(check=step.check, id=DOCTOR + name, verdict=verdict, message=message)
        case.device, case.variant = step.device, step.variant
        case.details.update(details)
        found.setdefault(name, case)

    for each in evaluated.findings:
        add(each.id, each.severity, each.evidence, fix=each.fix, source=each.source)
    no_gpu = "" if host.sample.gpus else "amdgpu drives no GPU here, so there is little to judge"
    if not matches(DOCTOR + _NO_FINDINGS, patterns):
        # Someone who asks for a rule by name gets its answer, whatever that is.
        tried |= {rule.id for rule in evaluation.ROCM_RULES}
        for rule in _RULES:
            reason = evaluated.unknown.get(rule, no_gpu)
            if rule not in tried:
                reason = f"it is not about a runtime that provides {provides}"
            add(rule, VERDICT_SKIP if reason else VERDICT_PASS, reason or "no problem")
    elif stack and not found and reported <= {DOCTOR + _NOT_EXAMINED}:
        add(_NO_FINDINGS, VERDICT_PASS, no_gpu or "no problem in what could be examined")
    if evaluated.unknown:
        rules = ", ".join(DOCTOR + rule for rule in evaluated.unknown)
        add(_NOT_EXAMINED, VERDICT_SKIP, "\n".join(evaluated.gaps()), **{NOT_EXAMINED: rules})
    return [c for c in found.values() if matches(c.id, patterns) and c.id not in reported]
