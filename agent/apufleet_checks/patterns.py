"""What --case selects. The agent uses this too, so it must not lead to torch."""

import fnmatch
from collections.abc import Sequence


def matches(case_id: str, patterns: Sequence[str]) -> bool:
    """A pattern may leave out the check's name, and may stop at any '/'."""
    return not patterns or any(
        fnmatch.fnmatchcase(f"{name}/", pattern.rstrip("/") + "/*")
        for pattern in patterns
        for name in (case_id, case_id.partition("/")[2])
    )
