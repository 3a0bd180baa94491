"""Runs a recipe as its script would, and says how it fares. Only a Child calls these."""

import math
import re
import time
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from apufleet_checks import devices
from apufleet_checks.calls import judgement, references
from apufleet_checks.calls.call import Call, mapped
from apufleet_checks.judging import blame
from apufleet_checks.judging.comparisons import Expectation, compare
from apufleet_checks.judging.tolerances import WORST_SPREADS, overall_limit
from apufleet_checks.repro import code
from apufleet_checks.repro.catching import TENSORS
from apufleet_checks.repro.children import Tell
from apufleet_checks.repro.recipes import Operand, Recipe

# The step in which a crash or a hang is the stack's.
ON_DEVICE = "on the device"
RIGHT, WRONG, RAISES, CRASHES, HANGS, INVALID, NO_REFERENCE = (
    *("right", "wrong", "raises", "crashes", "hangs"),
    # Float64 has no finite answer for it.
    "invalid",
    # The CPU has no kernel for it, or crashes too.
    "no reference",
)
# Elements. So few real values are written into the script.
_FEW = 16
_REPEAT_SECONDS = 5


class Limits(NamedTuple):
    """The most error that an honest kernel makes: in one element, as for isclose, and overall."""

    rtol: float
    atol: float
    overall: float


class Outcome(NamedTuple):
    symptom: str
    # For an exception, a crash or a hang: what happened.
    text: str = ""
    # The error over the limit.
    used: float = 0
    # None for a result that must be exact.
    limits: Limits | None = None
    # How often it was run.
    runs: int = 1

    def is_like(self, other: "Outcome") -> bool:
        """Whether it has that symptom, and for an exception that text but for its numbers."""
        texts = {re.sub(r"\d+", "", each.text) for each in (self, other)}
        return self.symptom == other.symptom and (self.symptom != RAISES or len(texts) == 1)


def probe(recipe: Recipe, directory: Path, compares: bool, checks: bool, tell: Tell) -> Outcome:
    """`checks` first tries it in float64, so that no mistake in a recipe reaches the GPU."""
    names: dict[str, Any] = {"Path": Path, "__file__": directory / "script"}
    try:
        source = [*code.imports(recipe), code.inputs(recipe), *code.functions(recipe, checks)]
        exec("\n".join(source), names)
        want = eval(code.in_float64(recipe), names) if checks else None
        judge = _Judge(recipe, names, want, tell) if compares else None
    except Exception as error:
        return Outcome(NO_REFERENCE if blame.is_unimplemented(error) else INVALID)
    device = devices.Device(recipe.device, torch.device(recipe.device))
    run, until = compile(code.on_device(recipe), "script", "eval"), math.inf
    outcome = Outcome(RIGHT)
    for runs in range(1, recipe.repeats + 1):
        tell(ON_DEVICE)
        try:
            got = eval(run, names)
            device.synchronize()
            got = got.detach().cpu() if judge else got
        except Exception as error:
            symptom = INVALID if blame.is_out_of_memory(error) else RAISES
            return Outcome(symptom, blame.summary(error).partition("\n")[0], runs=runs)
        tell("judging")
        try:
            outcome = (judge.of(got) if judge else outcome)._replace(runs=runs)
        except Exception as error:
            return Outcome(INVALID, blame.summary(error))
        until = min(until, time.monotonic() + _REPEAT_SECONDS)
        if outcome.symptom != RIGHT or time.monotonic() > until:
            break
    return outcome


def with_own_values(recipe: Recipe, directory: Path, _: Tell) -> Recipe:
    """Write small real inputs into the recipe, and cut the file down to the others."""
    names: dict[str, Any] = {"torch": torch, "Path": Path, "__file__": directory / "script"}
    exec(code.inputs(replace(recipe, switches=())), names)

    def written_out(operand: Operand) -> Operand:
        values = names[operand.name]
        if operand.values or values.numel() > _FEW or not values.double().isfinite().all():
            return operand
        return replace(operand, values=f"torch.tensor({values.tolist()}, dtype={operand.dtype})")

    recipe = recipe.with_operands(written_out)
    real = {each.name: names[each.name].clone() for each in recipe.operands if not each.values}
    torch.save(real, directory / TENSORS)
    return recipe


def stack(device: str, _: Tell) -> str:
    """Name torch's version and the device."""
    try:
        found = devices.Device(device, torch.device(device)).properties()
    except RuntimeError:
        return f"torch {torch.__version__}"
    chip = f" ({found['gcnArchName']})" if torch.version.hip and "gcnArchName" in found else ""
    return f"torch {torch.__version__} on {found['name']}{chip}"


class _Judge:
    """Judges as a script does, within limits that cover the tolerance of each element."""

    def __init__(self, recipe: Recipe, names: dict[str, Any], want: Any, tell: Tell) -> None:
        def tensor(item: Any) -> Any:
            return names[item.name].expand(item.shape) if isinstance(item, Operand) else item

        call = recipe.call
        self._call = Call(call.op, mapped(call.arguments, tensor), call.on_gpu)
        if recipe.is_attention and "backward" in recipe.name:
            self._call.arguments["out"] = _output_of_attention(self._call)
        if why_not := references.why_none(self._call):
            raise ValueError(why_not)
        if not want.numel() or not want.double().isfinite().all():
            raise ValueError("float64 gives no finite result")
        self._want: Tensor = want.detach()
        self._result, self._tell = str(recipe.result), tell
        self._limits: Limits | None = None

    def of(self, got: Tensor) -> Outcome:
        want = self._want
        if got.shape != want.shape:
            raise ValueError("its shape differs from float64's")
        outcome = self._of(got)
        is_suspect = outcome.symptom == WRONG and self._call.on_gpu
        if is_suspect and judgement.cpu_is_as_far(self._call, int(self._result), got, want):
            raise ValueError("torch's formula loses as much on any device")
        return outcome

    def _of(self, got: Tensor) -> Outcome:
        want = self._want
        if not got.is_floating_point():
            run = judgement.run_of(self._call, {self._result: got}, self._tell)
            if not torch.equal(run.right_values()[self._result], want):
                raise ValueError("the script's reference is not the one that judged the call")
            return Outcome(RIGHT) if torch.equal(got, want) else Outcome(WRONG, used=math.inf)
        limits = self._limits = self._limits or self._limits_for(got)
        error = (got.double() - want).abs().nan_to_num(math.inf, math.inf)
        worst = float((error / (limits.atol + limits.rtol * want.abs())).max())
        used = max(worst, float(error.norm() / want.norm()) / limits.overall)
        return Outcome(WRONG if used > 1 else RIGHT, used=used, limits=limits)

    def _limits_for(self, got: Tensor) -> Limits:
        want = self._want
        if want.abs().max() > torch.finfo(got.dtype).max / 2:
            raise ValueError("an honest result may overflow")
        run = judgement.run_of(self._call, {self._result: got}, self._tell)
        expected: Expectation = run.expectations()[self._result]
        if compare(want, expected).complaint or (squares := expected.squared_spread) is None:
            raise ValueError("the script's reference is not the one that judged the call")
        rtol = 2 * WORST_SPREADS * run.problem.precision(run.dtype, self._result)
        spreads = squares.sqrt()
        atol = max(float((WORST_SPREADS * spreads - rtol * want.abs()).max()), float(spreads.min()))
        # A few large elements decide the norm as if there were no others.
        count = float(1 / (squares / squares.sum()).square().sum())
        overall = overall_limit(max(int(count), 1)) * float(spreads.norm()) / float(want.norm())
        return Limits(rtol, atol, overall)


def _output_of_attention(backward: Call) -> Tensor:
    given = {name: each for name, each in backward.arguments.items() if "grad" not in name}
    forward = Call(backward.op, given, on_gpu=False)
    output = references.in_float64(forward, [each.double() for each in forward.tensors])[0]
    assert output is not None
    return output.to(given["query"].dtype)
