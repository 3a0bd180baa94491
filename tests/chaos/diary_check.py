"""The site check of a chaos run. It writes down what it does, where no fault can reach."""

import fcntl
import json
import os
import resource
import secrets
import time

from apufleet_checks.cases import Case, Failure

CASES = 6
PLANNED = "as planned"
_SECONDS = 0.08


def should_fail(seed, number):
    """A quarter of the jobs have a failure, which must never be lost."""
    return seed % (4 * CASES) == number


def cases(plan):
    # Where a limit on file size stands for a full disk, it is not meant for the diary.
    resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    home = os.environ["CHAOS_HOST"]
    diary = os.open(f"{home}/diary", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    worker = secrets.token_hex(8)

    def note(event, **facts):
        entry = {"event": event, "worker": worker, "pid": os.getpid(), "seed": plan.seed, **facts}
        os.write(diary, json.dumps(entry).encode() + b"\n")

    # The kernel holds this lock for as long as the process exists.
    try:
        fcntl.flock(diary, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        note("overlap")

    def run(trial, number):
        trial.details["nonce"] = nonce = secrets.token_hex(8)
        note("begin", case=number, nonce=nonce)
        time.sleep(_SECONDS)
        if should_fail(plan.seed, number):
            raise Failure(PLANNED)

    return [Case(str(n), lambda trial, n=n: run(trial, n)) for n in range(CASES)]
