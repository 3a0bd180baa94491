"""What the collector and its clients know of case ids. The checks cannot import this."""

import fnmatch
import glob
from collections.abc import Sequence

# These have a result only when they go wrong, so any later run of the check speaks for them.
_STAGES = ("start", "import-torch", "list-cases", "open-device", "between-cases", "exit")
# The doctor's rules are cases of `probe`, which have a result only when they find a problem.
DOCTOR = "probe/doctor/"
# The check that makes a job a burn-in.
STRESS = "stress"
# What the ids of the parts of its load start with.
LOAD = f"{STRESS}/load/"
LAST_LOAD = f"{LOAD}12"
# What precedes the id of a benchmark's case that a burn-in times again.
HOT = f"{STRESS}/hot/"
# One timed case of each kind of work, at a GPU's default sizes and then at a CPU's.
HEADLINES = (
    "matmul/bf16/4096",
    "matmul/fp32/4096",
    "bandwidth/read/*",
    "attention-speed/flash/forward/bf16/4096",
    "train/cnn/group/bf16/1024",
    "train/transformer/bf16/32x512",
    "llm-speed/*",
    "matmul/fp32/128",
    "attention-speed/flash/forward/fp32/512",
    "train/cnn/group/fp32/8",
)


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


def is_occasional(case_id: str) -> bool:
    """Whether it has a result only when it gives trouble, as a stage or a doctor's rule has."""
    return is_stage(case_id) or case_id.startswith(DOCTOR)


def includes(case_id: str, other: str) -> bool:
    """Whether a case is the other one, or a part of a burn-in that runs it."""
    if case_id in (other, HOT + other):
        return True
    if other.startswith("soak/"):
        # That is the load, which comes before anything hot.
        return case_id.startswith(f"{STRESS}/") and not case_id.endswith("/cold")
    return other.startswith("memory/patterns/") and case_id.startswith(f"{STRESS}/memory/")
