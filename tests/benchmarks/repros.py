"""For how many of the planted faults --repro gives a script that fails with it, and only then."""

import statistics
import sys
import time

from apufleet_checks.patterns import matches
from tests.support import repros
from tests.support.fault_table import FAULTS
from tests.support.local_runs import run_locally
from tests.support.planted import PlantedPython
from tests.support.programs import ROOT

# The table's module needs the checks, which a script must not. So they are gone before it runs.
_PLANT = f"""
import site
own = list(sys.path)
sys.path += [{str(ROOT)!r}, *(f"{ROOT}/{{x}}" for x in ("proto", "agent")), *site.getsitepackages([{sys.prefix!r}])]
from tests.support.fault_table import FAULTS
sys.path[:] = own
sys.modules.update(dict.fromkeys(name for name in sys.modules if name.startswith("apufleet")))
"""  # noqa: E501


def run(fleet, report, chosen=()):
    packages = repros.torch_alone(fleet.directory / "torch-alone")
    lines, seconds, false = [], [], 0
    for number, (name, (pattern, _)) in enumerate(FAULTS.items()):
        if not matches(pattern, chosen):
            continue
        directory, began = fleet.directory / str(number), time.monotonic()
        python = PlantedPython(directory / "stack", repros.planted(name))
        options = ["numerics", "--case", f"numerics/{pattern}*", "--seed", "1"]
        status, job = run_locally(
            directory, *options, "--repro", directory / "out", python=python, timeout=900
        )
        assert status == 1, name
        seconds.append(time.monotonic() - began)
        case = next(each for each in job["cases"] if "repro" in each["details"])
        print(f"  {name}: {case['details']['repro']}", flush=True)
        if script := next((directory / "out").rglob("repro.py"), None):
            bad = repros.run_alone(script, packages, f"{_PLANT}FAULTS[{name!r}][1]().__enter__()")
            good = repros.run_alone(script, packages)
            false += bool(good.returncode)
            if bad.returncode == 1 and "are wrong" in bad.stdout and not good.returncode:
                lines.append(script.read_text().count("\n"))
            else:
                print(f"    exits with {bad.returncode}, and {good.returncode} without the fault")
    report.add(f"scripts that show their fault, of {len(seconds)}", len(lines), at_least=30)
    report.add("scripts that fail on a good torch", false, at_most=0)
    report.add("lines in the median script", statistics.median(lines), at_most=40)
    report.add("lines in the longest", max(lines))
    report.add("the median run, with its script", statistics.median(seconds), "s")
