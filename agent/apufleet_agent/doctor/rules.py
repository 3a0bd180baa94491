"""What a rule is, and how a table of them finds problems."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Generic, Self, TypeVar

from apufleet.v1.doctor_pb2 import DoctorFinding
from apufleet.v1.result_pb2 import VERDICT_FAIL, VERDICT_WARN, Verdict
from apufleet_agent.doctor.facts import Facts, Unknown

T = TypeVar("T")
# Returns what it saw, or None if all is well. Raises Unknown if it cannot tell.
Test = Callable[[T], str | None]

ROCM = "https://github.com/ROCm/legacy-rocm-build/issues/"
THE_ROCK = "https://github.com/ROCm/TheRock/issues/"
AMD_GUIDE = "https://rocm.docs.amd.com/en/latest/how-to/system-optimization/strixhalo.html"
INSTALL_TORCH = (
    "Install a ROCm build for this GPU, such as `torch[device-gfx1151]` from "
    "https://stable.repo.amd.com/rocm/whl-next/"
)


class Evidence(str):
    """Evidence that may call for another fix than its rule's usual one."""

    fix = ""

    def mended_by(self, fix: str) -> Self:
        self.fix = fix
        return self


class WeakEvidence(Evidence):
    """Evidence that earns only a warning, whatever the rule's severity: a version, for example."""


def joined(parts: Iterable[str]) -> Evidence:
    """Join evidence. It is weak if every part is, and has the first fix that any part names."""
    parts = list(parts)
    kind = WeakEvidence if all(isinstance(part, WeakEvidence) for part in parts) else Evidence
    fixes = (part.fix for part in parts if isinstance(part, Evidence) and part.fix)
    return kind("; ".join(parts)).mended_by(next(fixes, ""))


def unless_it_ran(facts: Facts, evidence: str) -> str:
    if facts.ran_a_kernel:
        return WeakEvidence(f"{evidence}, though a first kernel did run")
    return evidence


@dataclass(frozen=True)
class Rule(Generic[T]):
    id: str
    severity: Verdict.ValueType
    test: Test[T]
    fix: str
    source: str
    # For the manual.
    when: str
    # For a rule about a hang of the GPU: whether, if it fires, the hang is to be expected here.
    hangs: Callable[[T], bool] | None = None


class Table(list[Rule[T]]):
    def rule(
        self,
        id: str,
        severity: Verdict.ValueType,
        *,
        when: str,
        fix: str,
        source: str,
        hangs: Callable[[T], bool] | None = None,
    ) -> Callable[[Test[T]], Test[T]]:
        def add(test: Test[T]) -> Test[T]:
            self.append(Rule(id, severity, test, fix, source, when, hangs))
            return test

        return add


@dataclass
class Evaluation:
    findings: list[DoctorFinding] = field(default_factory=list)
    # The reason, by rule.
    unknown: dict[str, str] = field(default_factory=dict)

    def consult(self, rules: Iterable[Rule[T]], subjects: Sequence[tuple[str, T]]) -> None:
        """Apply the rules, for one problem each. Evidence is labelled where subjects differ."""
        for rule in rules:
            seen = {}
            for label, subject in subjects:
                try:
                    if evidence := rule.test(subject):
                        seen[label] = evidence
                except Unknown as gap:
                    self.unknown[rule.id] = str(gap)
            if not seen:
                continue
            lines = [f"{label}: {evidence}" for label, evidence in seen.items()]
            if len(seen) == len(subjects) and len(set(seen.values())) == 1:
                lines = list(set(seen.values()))
            whole = joined(seen.values())
            self.findings.append(
                DoctorFinding(
                    id=rule.id,
                    severity=VERDICT_WARN if isinstance(whole, WeakEvidence) else rule.severity,
                    evidence=storable("; ".join(lines)),
                    fix=whole.fix or rule.fix,
                    source=rule.source,
                )
            )
        self.findings.sort(key=lambda finding: finding.severity != VERDICT_FAIL)

    def soften(self) -> None:
        """Turn every problem into a warning, for work on the CPU, which none can break."""
        for finding in self.findings:
            finding.severity = VERDICT_WARN

    def gaps(self) -> list[str]:
        rules: dict[str, list[str]] = {}
        for rule, reason in self.unknown.items():
            rules.setdefault(reason, []).append(rule)
        return [f"{', '.join(ids)}: {reason}" for reason, ids in rules.items()]


def storable(text: str) -> str:
    """Bound a text, and replace what protobuf or PostgreSQL refuses in a path or a name."""
    return text[:4000].encode(errors="replace").decode().replace("\0", "\ufffd")
