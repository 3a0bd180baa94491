"""Takes the place of a torch check: its one case makes a script for the case that has failed."""

import contextlib
import dataclasses
import importlib
import tempfile
import time
from pathlib import Path

import torch

from apufleet_checks import devices
from apufleet_checks.calls.watching import Watcher
from apufleet_checks.cases import Case, Failure, Plan, Skip, Trial, Untestable
from apufleet_checks.judging import blame
from apufleet_checks.repro import catching
from apufleet_checks.repro.catching import Catcher
from apufleet_checks.repro.children import Child, Died, Tell
from apufleet_checks.repro.making import Maker
from apufleet_checks.repro.probes import CRASHES, HANGS, INVALID, RAISES, RIGHT, WRONG, Outcome
from apufleet_checks.repro.recipes import Operand, Recipe

# Elements, in 100 MiB. Small copies take another way to the GPU.
_COPIED = 25 << 20
# Of a case in which no call was wrong at first, since its fault may come and go.
_RUNS = 10


def cases(plan: Plan) -> list[Case]:
    assert plan.repro
    # It opens no device, since only a process that has not can fork one that does.
    return [Case(plan.repro.case, _make, brief=True, on_device=False)]


def _make(trial: Trial) -> None:
    plan, asked = trial.plan, trial.plan.repro
    assert asked
    # Where the agent removes it, if this process is killed.
    with tempfile.TemporaryDirectory(dir=asked.directory) as name:
        caught = Path(name)
        ending = _catch(trial, caught, repeats=False)
        if ending.symptom in (WRONG, RIGHT) and not catching.caught(caught, catching.WRONG):
            again = _catch(trial, caught, repeats=True)
            ending = again if again.symptom == WRONG else ending
        place = "cpu" if asked.device == "cpu" else asked.device.replace("gpu", "cuda")
        maker = Maker(caught, plan.stall_limit, trial.beat)
        made = maker.make(ending, Path(asked.directory), asked.seconds, [_copying(place)])
    if not made:
        why = {RIGHT: "the case did not fail again", INVALID: ending.text}
        raise Skip(why.get(ending.symptom, "no single call that can be judged fails by itself"))
    trial.details["script"] = made.script
    trial.details |= {"holds": "values of the case's own tensors"} if made.holds_tensors else {}
    trial.message = made.message
    trial.warnings += [made.message] * (not made.reproduces)


def _catch(trial: Trial, directory: Path, repeats: bool) -> Outcome:
    """Run the case under watch, and say how it ended."""
    assert trial.plan.repro
    catcher = Catcher(directory, of_a_case=True)
    catcher.judges_repeats = repeats
    deadline = time.monotonic() + trial.plan.repro.seconds * (1 if repeats else 4)
    child = Child(lambda _, tell: _run(trial, catcher, tell), trial.beat)
    with contextlib.closing(child):
        try:
            ending: Outcome = child.call(None, trial.plan.stall_limit, deadline)
        except Died as death:
            return Outcome(HANGS if death.hung else CRASHES)
        except TimeoutError:
            return Outcome(INVALID, "the case ran out of time while it was watched")
    return ending


def _run(outer: Trial, catcher: Catcher, tell: Tell) -> Outcome:
    asked = outer.plan.repro
    assert asked
    plan = dataclasses.replace(outer.plan, time_limit=asked.seconds, selected=[asked.case])
    try:
        device = devices.open_devices(asked.device)[0]
        device.select()
        for case in importlib.import_module(asked.module).cases(plan):
            if case.name == asked.case:
                own = device if case.on_device else devices.CPU
                devices.seed_all(outer.seed, device)
                with Watcher(own.place, plan.host_budget, lambda _: None, tell, catcher).start():
                    for _ in range(_RUNS if catcher.judges_repeats else 1):
                        case.run(Trial(plan, outer.case_id, own, tell))
                device.synchronize()
    except (Skip, Untestable) as error:
        return Outcome(INVALID, f"the case could not be run again: {error}")
    except Failure:
        return Outcome(WRONG)
    except Exception as error:
        return Outcome(RAISES, blame.summary(error).partition("\n")[0])
    return Outcome(RIGHT)


def _copying(device: str) -> Recipe:
    """A round trip of data, which no watcher can judge and which any broken device fails."""
    operand = Operand("x", (_COPIED,), torch.int32, limit=1 << 30)
    draw = "torch.randint(0, {limit}, {shape})"
    operand = dataclasses.replace(operand, values=draw, draws=(draw,))
    return Recipe("aten.clone.default", {"self": operand}, device, variables=catching.settings())
