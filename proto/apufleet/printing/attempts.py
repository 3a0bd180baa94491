"""A job's attempts, of which a host with only short gaps can have hundreds."""

import itertools
from collections import Counter
from collections.abc import Sequence

from apufleet.printing import words
from apufleet.quantities import format_duration
from apufleet.v1.job_pb2 import (
    ATTEMPT_OUTCOME_COMPLETED,
    ATTEMPT_OUTCOME_UNSPECIFIED,
    ATTEMPT_OUTCOME_YIELDED,
    Attempt,
    Job,
)

_LONGEST_UNFOLDED = 4
_CAUSES_SHOWN = 3


def rows(job: Job, *, verbose: bool) -> list[list[str]]:
    """Number, outcome, time and reason. Of a long run of yields, only the last has its own row."""
    found = []
    for yielded, group in itertools.groupby(job.attempts, _merely_yielded):
        run = list(group)
        if yielded and not verbose and len(run) > _LONGEST_UNFOLDED:
            found += [_folded(run[:-1]), _row(run[-1])]
        else:
            found += map(_row, run)
    return found


def are_unusual(job: Job) -> bool:
    usual = (ATTEMPT_OUTCOME_COMPLETED, ATTEMPT_OUTCOME_UNSPECIFIED)
    return len(job.attempts) > 1 or any(each.outcome not in usual for each in job.attempts)


def in_brief(job: Job) -> str:
    """Such as "3 yielded (last: a user came), 1 completed". Nothing for a single attempt."""
    if len(job.attempts) < 2:
        return ""
    parts = []
    for outcome, count in Counter(map(words.outcome, job.attempts)).items():
        last = next(each for each in reversed(job.attempts) if words.outcome(each) == outcome)
        reason = words.own_reason(job, last.reason)
        parts.append(f"{count:,} {outcome}" + f" ({'last: ' * (count > 1)}{reason})" * bool(reason))
    return ", ".join(parts)


def harm(job: Job) -> str:
    """What befell the GPU or the host, or nothing."""
    return "\n".join(
        each.harm.reason + f"; quarantined {each.harm.case_id}" * bool(each.harm.case_id)
        for each in job.attempts
        if each.HasField("harm")
    )


def _merely_yielded(attempt: Attempt) -> bool:
    return attempt.outcome == ATTEMPT_OUTCOME_YIELDED and not attempt.HasField("harm")


def _row(attempt: Attempt) -> list[str]:
    return [str(attempt.number), words.outcome(attempt), _time([attempt]), attempt.reason]


def _folded(run: Sequence[Attempt]) -> list[str]:
    causes = Counter(each.reason for each in run).most_common()
    told = [f"{reason} ({count})" for reason, count in causes[:_CAUSES_SHOWN]]
    if others := sum(count for _, count in causes[_CAUSES_SHOWN:]):
        told.append(f"other causes ({others})")
    numbers = f"{run[0].number}-{run[-1].number}"
    return [numbers, f"yielded {len(run)} times", _time(run), "; ".join(told)]


def _time(run: Sequence[Attempt]) -> str:
    seconds = sum(each.seconds for each in run)
    return format_duration(seconds) if seconds else ""
