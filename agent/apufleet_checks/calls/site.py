"""A site's check that is a program of its own: `script` in the agent's config."""

import os
from collections.abc import Callable, Sequence

from apufleet_checks.calls import outcomes, program
from apufleet_checks.calls.watching import Watcher
from apufleet_checks.cases import Case, Failure, Plan, Trial, Untestable
from apufleet_checks.judging import blame


def cases_of(command: Sequence[str]) -> Callable[[Plan], list[Case]]:
    return lambda _: [Case("calls", lambda trial: _verify(trial, command))]


def _verify(trial: Trial, command: Sequence[str]) -> None:
    if not os.path.isfile(command[0]):
        raise Untestable(f"this runtime has no {command[0]}; a container needs it mounted")
    entries: list[outcomes.Entry] = []
    trial.taints, problem = True, ""
    watcher = Watcher(trial.device.place, trial.plan.host_budget, entries.append, trial.beat)
    os.chdir(os.path.dirname(command[0]))
    try:
        with watcher.start():
            program.run(command, entries.append)
    except SystemExit as ending:
        problem = f"the program exited with {ending.code}" if ending.code else ""
    except Exception as error:
        problem = f"the program raised {blame.summary(error)}"
    program.note_unseen(entries.append)
    found = outcomes.summarise(entries)
    if skipped := [f"{it.name}: {it.message}" for it in found if it.verdict == "skip"]:
        trial.details["not_judged"] = "\n".join(skipped)
    if lead := next((each for each in found if each.verdict in ("fail", "warn")), None):
        trial.details |= lead.details
        if lead.verdict == "fail":
            raise Failure(f"{lead.name}: {lead.message}")
        trial.warnings.append(f"{lead.name}: {lead.message}")
    if not (judged := outcomes.count_computed(entries)):
        problem = problem or f"nothing was judged on {trial.device.name}, other than any copies"
    if problem:
        raise Untestable(problem)
    trial.message = f"{judged:,} distinct calls agree with float64"
