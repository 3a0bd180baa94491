"""Which stacks a known issue covers, and what it does to a result."""

import re
from collections.abc import Callable, Iterable, Sequence

from apufleet import case_ids
from apufleet.v1.host_pb2 import Fingerprint
from apufleet.v1.known_issue_pb2 import KnownIssue
from apufleet.v1.result_pb2 import VERDICT_FAIL, VERDICT_WARN, CaseResult

# The key in CaseResult.details that holds the id of the known issue.
DETAIL = "known_issue"
# How the message of such a result starts.
_PREFIX = "known issue ("


def covers(issue: KnownIssue, stack: Fingerprint) -> bool:
    if issue.fingerprint_digest:
        return issue.fingerprint_digest == stack.digest
    return bool(issue.stack) and all(
        name in stack.components and _is_version(stack.components[name], wanted)
        for name, wanted in issue.stack.items()
    )


def apply(
    case: CaseResult,
    issues: Iterable[KnownIssue],
    stack: Fingerprint,
    matches: Callable[[str, Sequence[str]], bool] = case_ids.matches,
) -> CaseResult:
    """Return a copy that warns if the failure is known on this stack, or else the case itself."""
    if case.verdict != VERDICT_FAIL:
        return case
    for issue in issues:
        if issue.cases and covers(issue, stack) and matches(case.id, issue.cases):
            known = CaseResult()
            known.CopyFrom(case)
            known.verdict = VERDICT_WARN
            known.message = explained(case.message, issue)
            known.details[DETAIL] = issue.id
            return known
    return case


def explained(message: str, issue: KnownIssue) -> str:
    """Put a known issue's reason before a failure's message."""
    return f"{_PREFIX}{issue.reason}): {message}".removesuffix(": ")


def unexplained(message: str) -> str:
    """Undo `explained`."""
    return re.sub(rf"^{re.escape(_PREFIX)}.*?\)(: |$)", "", message)


def reapply(case: CaseResult, issues: Iterable[KnownIssue], stack: Fingerprint) -> CaseResult:
    """Judge a result by these known issues, in place of those that its agent had."""
    if case.verdict == VERDICT_WARN and case.message.startswith(_PREFIX):
        case = CaseResult.FromString(case.SerializeToString())
        case.verdict, case.message = VERDICT_FAIL, unexplained(case.message)
        case.details.pop(DETAIL, None)
    return apply(case, issues, stack)


def is_known(case: CaseResult) -> bool:
    """Whether a result is a failure that a known issue has turned into a warning."""
    # A result that is cut down to its verdict loses its details.
    marked = DETAIL in case.details or case.message.startswith(_PREFIX)
    return case.verdict == VERDICT_WARN and marked


def _is_version(found: str, wanted: str) -> bool:
    # PEP 440's rule: a version without a local part stands for each build of it.
    return wanted in (found, found.partition("+")[0])
