"""`make bench`: each benchmark prints its figures, and the run fails if one misses its target."""

import contextlib
import importlib
import io
import os
import sys
import tempfile
from pathlib import Path

from tests.benchmarks.figures import Report
from tests.support.fleet import Fleet

BENCHMARKS = (
    "exporter",
    "suites",
    "demo",
    "timing",
    "verify",
    "llm_suites",
    "llm_speed",
    "giving_way",
    "priority",
    "health",
    "detection",
    "two_runs",
    "qualifying",
    "sampling",
    "hosts",
    "intake",
    "queries",
    "status",
    "two_collectors",
    "notifying",
    "result_size",
    "bad_night",
)
# These take up to half an hour each, and run only when named.
LONG = (
    "seeds",
    "llm_runs",
    "healthy_runs",
    "repros",
    "gpu_sizes",
    "ten_million",
    "thousand_jobs",
)


def main(names):
    if unknown := set(names) - {*BENCHMARKS, *LONG}:
        sys.exit(f"unknown benchmark {unknown.pop()}; choose from {', '.join(BENCHMARKS + LONG)}")
    report = Report()
    for name in names or BENCHMARKS:
        print(f"\n{name}, on {len(os.sched_getaffinity(0))} cores")
        with tempfile.TemporaryDirectory() as directory:
            fleet = Fleet(Path(directory))
            try:
                importlib.import_module(f"tests.benchmarks.{name}").run(fleet, report)
            finally:
                # It prints the daemons' logs, for failed tests.
                with contextlib.redirect_stdout(io.StringIO()):
                    fleet.close()
    sys.exit(f"\nmissed: {'; '.join(report.missed)}" if report.missed else 0)


main(sys.argv[1:])
