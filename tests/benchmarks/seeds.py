"""False failures: the checks that judge numbers, on healthy torch, under many seeds."""

from apufleet_checks import devices
from tests.support.faults import run_cases
from tests.support.trials import measured

SEEDS = range(1000, 1100)


def run(fleet, report):
    failed, count, closest = 0, 0, (0, "")
    for seed in SEEDS:
        for check in ("numerics", "attention"):
            with devices.cpu_threads(1):
                failures, passed = run_cases(check, seed=seed)
            for case_id, (message, _) in failures.items():
                print(f"  seed {seed}, {case_id}: {message}")
            failed, count = failed + len(failures), count + len(failures) + len(passed)
            for case_id, trial in passed.items():
                used = measured(trial).get("tolerance_used", 0)
                closest = max(closest, (used, f"{case_id}, seed {seed}"))
        print(f"  seed {seed}: {failed} failures so far; closest {closest}", flush=True)
    report.add(f"cases run under {len(SEEDS)} seeds, in thousands", count / 1000)
    report.add("false failures", failed, at_most=0)
    report.add(f"most of a tolerance used: {closest[1]}", closest[0])
