"""How often `qualify` refuses an identical candidate, and one with a single slower series."""

import statistics

from apufleet.v1.qualification_pb2 import DECISION_GO, DECISION_NO_GO
from tests.support.candidates import qualified

CANDIDATES = 300


def run(fleet, report):
    for loss in (0, 0.2, 0.05, 0.15):
        count = CANDIDATES if loss in (0, 0.2) else CANDIDATES // 3
        found, rounds = zip(*(qualified(seed, loss=loss) for seed in range(count)), strict=True)
        go, no_go = (
            100 * sum(each.decision == it for each in found) / count
            for it in (DECISION_GO, DECISION_NO_GO)
        )
        print(f"  {count} candidates with one series {loss:.0%} slower")
        report.add("  no-go", no_go, "%", **({"at_least": 99} if loss == 0.2 else {}))
        report.add("  no-go or undecided", 100 - go, "%", **({} if loss else {"at_most": 1}))
        report.add("  rounds, in the median", statistics.median(rounds))
