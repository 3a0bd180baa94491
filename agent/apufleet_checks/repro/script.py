"""The text of a script that shows one failing call."""

import json
import math
import textwrap
from collections.abc import Sequence

from apufleet_checks.calls.call import type_name
from apufleet_checks.repro import code
from apufleet_checks.repro.probes import HANGS, RAISES, RIGHT, WRONG, Limits, Outcome
from apufleet_checks.repro.recipes import Recipe

# The limits lie between an honest kernel's error and the fault's, at most this far above the first.
_MOST_MARGIN = 4


def headline(recipe: Recipe, outcome: Outcome) -> str:
    """Such as "torch.mm gives a wrong result in fp16"."""
    what = {RAISES: "raises an error", RIGHT: "gave a wrong result", WRONG: "gives a wrong result"}
    how = what.get(outcome.symptom, outcome.text)
    now_and_then = ", now and then" * (recipe.repeats > 1)
    return f"{code.title(recipe)} {how} in {type_name(recipe.dtype)}{now_and_then}"


def text(
    recipe: Recipe, outcome: Outcome, boundary: Sequence[str], stack: str, patience: float
) -> str:
    """`patience` is the seconds after which the script calls it a hang."""
    compares = outcome.symptom in (RIGHT, WRONG)
    ending = _comparison(recipe, outcome) if compares else _run(recipe, outcome, patience)
    start = [_docstring(recipe, outcome, boundary, stack), *_imports(recipe, outcome, compares)]
    parts = ["\n\n".join([*start, code.inputs(recipe)]), *code.functions(recipe, compares), ending]
    return "\n\n\n".join(parts) + "\n"


def _docstring(recipe: Recipe, outcome: Outcome, boundary: Sequence[str], stack: str) -> str:
    facts = [f"The error is {outcome.text.rstrip('.')}."] * (outcome.symptom == RAISES)
    facts += [f"Notes: {'; '.join(boundary)}."] * bool(boundary)
    facts += [f"Seen with {stack}."] * bool(stack)
    facts.append("This script exits with 0 only if all is well.")
    lines = [f"{headline(recipe, outcome)}.", "", *facts]
    body = "\n".join(textwrap.fill(line, code.WIDTH - 4) for line in lines)
    # An error's text could otherwise end the string.
    return '"""' + body.replace("\\", "\\\\").replace('"', "'") + '\n"""'


def _imports(recipe: Recipe, outcome: Outcome, compares: bool) -> list[str]:
    needed = {
        "import faulthandler": outcome.symptom == HANGS,
        "import os": bool(recipe.variables),
        "import sys": compares,
        "from pathlib import Path": any(not each.values for each in recipe.operands),
    }
    settings = (
        f"os.environ[{json.dumps(k)}] = {json.dumps(v)}" for k, v in recipe.variables.items()
    )
    blocks = (filter(needed.get, needed), settings, code.imports(recipe))
    return list(filter(None, map("\n".join, blocks)))


def _run(recipe: Recipe, outcome: Outcome, patience: float) -> str:
    watchdog = f"faulthandler.dump_traceback_later({math.ceil(patience)}, exit=True)"
    lines = [watchdog] * (outcome.symptom == HANGS) + _repeated(recipe, [code.on_device(recipe)])
    lines += ["torch.cuda.synchronize(device)"] * (recipe.device != "cpu")
    return "\n".join([*lines, 'print("It ran to its end.")'])


def _comparison(recipe: Recipe, outcome: Outcome) -> str:
    run = f"got = {code.on_device(recipe)}.cpu()"
    count = "{wrong.sum()} of {wrong.numel()} elements are wrong"
    if outcome.limits is None:
        steps, failed = [run, "wrong = got != want"], "wrong.any()"
        said = [f'print(f"{count}.")']
    else:
        margin = min(max(math.sqrt(outcome.used), 1), _MOST_MARGIN)
        limits = Limits(*(float(f"{margin * each:.2g}") for each in outcome.limits))
        steps = [
            f"{run}.double()",
            f"wrong = ~torch.isclose(got, want, rtol={limits.rtol:g}, atol={limits.atol:g})",
            "error = (got - want).norm() / want.norm()",
        ]
        failed = f"wrong.any() or error > {limits.overall:g}"
        said = [
            f'print(f"{count}.")',
            'print(f"The largest difference is {(got - want).abs().max():.3g}.")',
            f'print(f"The relative error is {{error:.2g}}; rounding explains {limits.overall:g}.")',
        ]
    if recipe.repeats > 1:
        steps.append(f"if {failed}:\n    break")
    lines = [f"want = {code.in_float64(recipe)}", *_repeated(recipe, steps), *said]
    return "\n".join([*lines, f"sys.exit(1 if {failed} else 0)"])


def _repeated(recipe: Recipe, lines: list[str]) -> list[str]:
    if recipe.repeats == 1:
        return lines
    return [f"for _ in range({recipe.repeats}):", textwrap.indent("\n".join(lines), "    ")]
