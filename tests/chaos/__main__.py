"""`make chaos`: seeded faults against real processes on loopback (docs/maintainers/testing.md)."""

import argparse
import os
import secrets
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

# Must be set before gRPC is first imported, or it breaks the children that are spawned.
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"

from tests.chaos import disks
from tests.chaos.evidence import ran_out_of_retries, violations
from tests.chaos.rig import Rig
from tests.chaos.run import Run

ENGINES = ("sqlite", "postgresql")


def main():
    parser = argparse.ArgumentParser("python -m tests.chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6))
    parser.add_argument("--faults", type=int, default=1000, help="on each database")
    parser.add_argument("--minutes", type=float, default=45, help="at most, on each database")
    parser.add_argument("--hosts", type=int, default=3)
    parser.add_argument("--db", choices=ENGINES, help="only this one")
    options = parser.parse_args()
    disks.enter_mount_namespace()
    for name in [name for name in os.environ if name.startswith("APUFLEET_")]:
        del os.environ[name]
    # Daemons start hundreds of times, and compiling would be much of the work.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    print(f"seed {options.seed}; full disks by {disks.method()}", flush=True)
    engines = [options.db] if options.db else ENGINES
    columns = [_run(engine, options) for engine in engines]
    print(f"\n{'':36}", *(f"{engine:>10}" for engine in engines))
    for part in zip(*columns, strict=True):
        for row in dict.fromkeys(name for column in reversed(part) for name in column):
            print(f"{row:36}", *(f"{column.get(row, 0):10}" for column in part))
        print()
    return int(any(totals["violations"] for _, totals in columns))


def _run(engine, options):
    directory = Path(tempfile.mkdtemp(prefix=f"apufleet-chaos-{engine}-"))
    rig, started = Rig(directory, engine), time.monotonic()
    try:
        rig.start(options.hosts)
        run = Run(rig, options.seed)
        run.play(options.faults, started + 60 * options.minutes)
    finally:
        rig.close()
    evidence = rig.evidence
    found = violations(evidence)
    if run.struck.total() < options.faults:
        found.append(f"only {run.struck.total()} faults fitted in the time")
    for violation in found:
        print(f"{engine}: {violation}")
    if found:
        print(f"{engine}: the logs and diaries are in {directory}", flush=True)
    else:
        shutil.rmtree(directory)
    stored = {
        c.details.get("nonce") for j in evidence.jobs for c in (*j.cases, *j.superseded_cases)
    }
    finished = {entry["nonce"] for entry in evidence.finished_results()}
    totals = {
        "faults": run.struck.total(),
        "  held past every timeout": len(run.long),
        "jobs acknowledged": len(evidence.acknowledged),
        "  cancelled": len(evidence.cancelled),
        "  out of retries": sum(map(ran_out_of_retries, evidence.jobs)),
        "attempts": sum(len(job.attempts) for job in evidence.jobs),
        "results stored": len(stored),
        "results destroyed or restored away": len(evidence.destroyed & (finished - stored)),
        "seconds": round(time.monotonic() - started),
        "violations": len(found),
    }
    return dict(sorted(run.struck.items())), totals


sys.exit(main())
