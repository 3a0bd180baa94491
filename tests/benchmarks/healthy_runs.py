"""False changes of speed: `benchmark` on the CPU, again and again, with nothing changed."""

from collections import Counter

from tests.support.local_runs import run_locally

RUNS = 40


def run(fleet, report):
    run_locally(fleet.directory, "benchmark", root="/")
    runs = Counter()
    for number in range(RUNS):
        _, job = run_locally(fleet.directory, "benchmark", root="/", timeout=300)
        since = job["since_last_run"]
        parts = (*since["earlier"], *since.get("still_worse", ()))
        moved = [case for part in parts for case in part.get("cases", ())]
        runs.update({case["difference"] for case in moved}, retimed=len(job["attempts"]) > 1)
        changes = ", ".join(f"{case['case_id']} {case.get('change', 0):+.0%}" for case in moved)
        print(f"  run {number}: {len(job['attempts'])} attempts; {changes}", flush=True)
    report.add(f"runs that timed a speed again, of {RUNS}", runs["retimed"])
    report.add("runs that called a speed faster", runs["DIFFERENCE_FASTER"])
    report.add("runs that called a speed slower", runs["DIFFERENCE_SLOWER"], at_most=0)
