"""What the collector and its clients know of case ids. The checks cannot import this."""

import fnmatch
import glob
from collections.abc import Sequence

# These have a result only when they go wrong, so any later run of the check speaks for them.
_STAGES = ("start", "import-torch", "list-cases", "open-device", "between-cases", "exit")
# The doctor's rules are cases of `probe`, which have a result only when they find a problem.
DOCTOR = "probe/doctor/"


def matches(case_id: str, patterns: Sequence[str]) -> bool:
    """The worker's rule for --case: a pattern may leave out the check, and may stop at any '/'."""
    names = (f"{case_id}/", f"{case_id.partition('/')[2]}/")
    wanted = [pattern.rstrip("/") + "/*" for pattern in patterns]
    return not wanted or any(fnmatch.fnmatchcase(name, each) for name in names for each in wanted)


def pattern_for(case_id: str) -> str:
    return glob.escape(case_id)


def is_stage(case_id: str) -> bool:
    """Whether it names a stage of the worker's life, such as importing torch, and no real case."""
    return case_id.partition("/")[2] in _STAGES
