"""How often `run` calls a speed changed: on a steady host, and after one case has slowed."""

from tests.support.repeated_runs import CASES, moved

RUNS = 200
# Each case's own noise, the noise that they share, and whether the target applies.
SETTINGS = ((0.01, 0.005, True), (0.03, 0.01, True), (0.05, 0.02, False), (0.01, 0.05, False))


def run(fleet, report):
    for noise, shared, targeted in SETTINGS:
        for earlier in (1, 8):
            print(f"  {noise:.0%} noise and {shared:.1%} shared, {CASES} cases, {earlier} earlier")
            alarms = sum(bool(moved(seed, earlier, noise, shared)) for seed in range(RUNS))
            target = {"at_most": 4} if targeted else {}
            report.add(f"  steady runs with a change, of {RUNS}", alarms, **target)
            for loss in (0.1, 0.3):

                def speeds(number, loss=loss):
                    return 1 if number else 1 - loss

                found = sum(0 in moved(s, earlier, noise, shared, speeds) for s in range(RUNS // 4))
                report.add(f"  losses of {loss:.0%} found, of {RUNS // 4}", found)
