"""Every case of `numerics` and `attention` at a GPU's sizes, and what its references cost."""

import json
import subprocess
import sys

from tests.support.programs import ROOT
from tests.support.releases import first_release


def start(check, output, env=None):
    with output.open("w") as file:
        # -P keeps the script's neighbours from shadowing the modules that torch imports.
        command = [sys.executable, "-P", ROOT / "tests/support/gpu_sizes.py", check]
        return subprocess.Popen(command, stdout=file, env=env)


def run(fleet, report):
    released = first_release(fleet.directory / "released") | {"REFERENCES_ONLY": "1"}
    for check in ("attention", "numerics"):
        outputs = [fleet.directory / name for name in ("ours", "theirs")]
        processes = [start(check, outputs[0]), start(check, outputs[1], released)]
        assert [process.wait() for process in processes] == [0, 0]
        ours, theirs = (list(map(json.loads, each.read_text().splitlines())) for each in outputs)
        failed = [case for case in ours if case["verdict"] == "fail"]
        for case in failed:
            print(f"  {case['id']}: {case['message']}")
        now, before = (sum(case["references"] for case in cases) for cases in (ours, theirs))
        report.add(f"{check}: cases that passed", sum(case["verdict"] == "pass" for case in ours))
        report.add(f"{check}: false failures", len(failed), at_most=0)
        report.add(f"{check}: most of a tolerance used", max(case["used"] for case in ours))
        report.add(f"{check}: CPU time of the references", now, "s")
        report.add(f"{check}: the same in release 0.1.0", before, "s")
        report.add(f"{check}: as a share of that", now / before, at_most=0.333)
