"""Turns a known fault into a warning, once its workaround has given the right answer."""

from collections.abc import Callable
from pathlib import Path

import torch

from apufleet_checks import inventory
from apufleet_checks.cases import Failure, Skip, Trial, WrongResult
from apufleet_checks.upstream import known_faults


def run_or_work_around(trial: Trial, run: Callable[[], None], instead: Callable[[], None]) -> None:
    """Run a case. If it meets a known fault, `instead` does the same work with the workaround."""
    try:
        return run()
    except (WrongResult, RuntimeError) as error:
        seen = known_faults.Symptom(raised=str(error))
        if isinstance(error, WrongResult):
            seen = known_faults.Symptom(result=error.result, error=error.error)
        if not (fault := known_faults.find(trial.case_id, seen, lambda: _versions(trial))):
            raise
        # Only the text is kept, since the traceback holds the first run's tensors.
        found = str(error).strip().partition("\n")[0]
    details, trial.details, trial.measurements = trial.details, {}, []
    try:
        instead()
    except Skip as skip:
        details["workaround"] = f"not tried in full: {skip}"
    trial.details = details | {"known_fault": fault.id, "found": found, "source": fault.source}
    message = f"this torch {fault.effect}; {fault.workaround}"
    if trial.plan.strict:
        raise Failure(message)
    return trial.warnings.insert(0, message)


def _versions(trial: Trial) -> known_faults.Versions:
    aotriton = inventory.aotriton_version(Path(torch.__file__).parent)
    device = trial.device
    return known_faults.Versions(device.is_gpu, device.architecture, torch.__version__, aotriton)
