"""From a caught call to its script, in this process. `make bench` tries every planted fault."""

import contextlib
from dataclasses import replace

import pytest
import torch

from apufleet_checks.calls.call import Call
from apufleet_checks.calls.watching import Watcher
from apufleet_checks.repro import catching, code, probes, script
from apufleet_checks.repro.catching import Catcher
from apufleet_checks.repro.making import Maker
from apufleet_checks.repro.shrinking import Shrinker, drawn
from tests.support.fault_table import FAULTS, scale, zero
from tests.support.faults import damage, run_cases
from tests.support.repros import status_here


def quiet(*_):
    pass


def written(directory, fault, work):
    """Return the script for the first wrong call of `work`, and what is said of its boundary."""

    def probe(recipe):
        return probes.probe(recipe, directory, True, True, quiet)

    with fault():
        with Watcher(torch.device("cpu"), None, quiet, catcher=Catcher(directory, True)).start():
            work()
        recipe = catching.caught(directory, catching.WRONG).with_operands(drawn(0))
        shrinker = Shrinker(recipe, probe(recipe), probe)
        assert shrinker.outcome.symptom == probes.WRONG
        assert shrinker.shrink()
        boundary = shrinker.boundary()
        recipe = probes.with_own_values(shrinker.recipe, directory, quiet)
        text = script.text(recipe, shrinker.outcome, boundary, "", 60)
        (path := directory / "repro.py").write_text(text)
        assert status_here(path) == 1
    assert status_here(path) == 0
    assert "apufleet" not in text
    return text, boundary


@pytest.mark.parametrize(
    ("name", "says"),
    [
        ("a transpose ignored", "a contiguous layout is fine"),
        ("batches past 1024 lost", "fails from 1,025 in dimension 0 of x"),
        ("half of LayerNorm's weight gradient lost", "fails from 33 columns in grad_out"),
        ("a convolution's border lost", "a contiguous layout is fine"),
        ("a strided product", "a contiguous layout is fine"),
        ("ignore_index ignored", "fp16 and bf16 fail too"),
        ("Adam's foreach step 1 % too long", ""),
    ],
)
def test_a_script_fails_under_its_fault_alone(tmp_path, name, says):
    pattern, fault = FAULTS[name]
    text, boundary = written(tmp_path, fault, lambda: run_cases("numerics", [f"{pattern}*"]))
    assert says in ["", *boundary]
    assert text.count("\n") <= 50
    assert "inputs.pt" not in text


def test_a_boundary_of_size_and_type_is_found(tmp_path):
    def fault():
        return damage("mm", zero(slice(4096, None)), lambda a, _: a.dtype == torch.bfloat16)

    a, b = torch.randn(9000, 40).bfloat16(), torch.randn(40, 40).bfloat16()
    text, boundary = written(tmp_path, fault, lambda: a @ b)
    assert boundary == ["fails from 4,097 rows in x", "fp32 and fp16 are fine"]
    assert "torch.mm(x, mat2)" in text


def test_shrinking_stops_when_its_time_is_spent_and_keeps_what_fails(tmp_path):
    call = Call(torch.ops.aten.neg.default, {"self": torch.ones(900, 7)}, False)
    Catcher(tmp_path).begins(call, call)
    answers = iter([wrong := probes.Outcome(probes.WRONG, used=9)] * 3)

    def probe(_):
        if answer := next(answers, None):
            return answer
        raise TimeoutError

    shrinker = Shrinker(catching.caught(tmp_path, catching.LAST), wrong, probe)
    assert (shrinker.shrink(), shrinker.boundary()) == (False, [])
    assert shrinker.recipe.operands[0].shape == (1, 7)


def test_integers_that_are_written_out_count_as_the_programs_own_values(tmp_path):
    call = Call(torch.ops.aten.neg.default, {"self": torch.tensor([4, 8, 15])}, False)
    Catcher(tmp_path).begins(call, call)
    recipe = catching.caught(tmp_path, catching.LAST)
    assert ("[4, 8, 15]" in code.inputs(recipe), recipe.operands[0].is_real) == (True, True)
    assert not recipe.with_operands(drawn(0)).operands[0].is_real


@pytest.mark.parametrize(("text", "shown"), [("import os; os.abort()", True), ("1 / 0", False)])
def test_a_script_that_only_raises_does_not_show_a_crash(tmp_path, text, shown):
    maker = Maker(tmp_path, 5, quiet)
    assert (maker._why_not_shown(text, tmp_path, probes.Outcome(probes.CRASHES)) == "") == shown


def test_a_number_is_compared_as_torch_rounds_it(tmp_path):
    def fault():
        return damage("gt", lambda out: out.logical_not_(), lambda x, _: x.numel() > 5000)

    x = torch.randn(9000).bfloat16()
    assert "fails from 5,001 in dimension 0 of x" in written(tmp_path, fault, lambda: x > 0.3)[1]


@pytest.mark.filterwarnings("ignore:Flash attention")
@pytest.mark.parametrize(("part", "result"), [("", 0), ("_backward", 1)])
def test_attention_is_called_as_a_program_calls_it(tmp_path, part, result):
    def fault():
        op = f"_scaled_dot_product_flash_attention_for_cpu{part}"
        return damage(op, scale(1.5), lambda *args: args[1].shape[-1] > 64, result)

    def work():
        query, key, value = (torch.randn(2, 3, 20, 72, requires_grad=True) for _ in range(3))
        out = torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        out.backward(torch.randn_like(out))

    text, boundary = written(tmp_path, fault, work)
    assert "SDPBackend.FLASH_ATTENTION" in text
    assert any(each.startswith("fails from 65 in dimension 3") for each in boundary)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        lambda x: x.permute(0, 2, 1, 3),
        lambda x: x[:, 1:, :, ::2],
        lambda x: x[:, :1].expand(-1, 5, -1, -1),
        lambda x: x.contiguous(memory_format=torch.channels_last)[..., 1:],
    ],
)
def test_a_script_lays_its_inputs_out_as_they_were(tmp_path, view):
    x = view(torch.randn(2, 3, 4, 6))
    call = Call(torch.ops.aten.neg.default, {"self": x}, False)
    Catcher(tmp_path).wrong(call, call.copied(), 0)
    recipe, names = (
        catching.caught(tmp_path, catching.WRONG),
        {"torch": torch, "Path": type(tmp_path)},
    )
    names["__file__"] = tmp_path / "script"
    exec(
        "\n".join([code.inputs(recipe), *code.functions(recipe, False), "compute = lambda x: x"]),
        names,
    )
    made = eval(code.on_device(recipe), names)
    assert (made.stride(), made.storage_offset()) == (x.stride(), x.storage_offset())
    assert torch.equal(made, x)


def test_a_gpus_own_operator_gets_a_reference_that_the_cpu_can_run(tmp_path):
    x, ones = torch.randn(4, 3, 5, 5), torch.ones(3)
    args = (x, ones, ones, ones.clone(), ones.clone(), True, 0.1, 1e-5)
    call = Call.of(torch.ops.aten.miopen_batch_norm.default, args, {}, False)
    Catcher(tmp_path).begins(call, call)
    recipe, names = replace(catching.caught(tmp_path, catching.LAST), public=True), {"torch": torch}
    exec(source := "\n".join([code.inputs(recipe), *code.functions(recipe, True)]), names)
    assert "torch.miopen_batch_norm(" in source
    assert eval(code.in_float64(recipe), names).shape == x.shape


def test_an_errors_text_cannot_break_out_of_the_scripts_docstring(tmp_path):
    call = Call(torch.ops.aten.neg.default, {"self": torch.ones(2)}, False)
    Catcher(tmp_path).begins(call, call)
    outcome = probes.Outcome(probes.RAISES, 'RuntimeError: """ + 1 / 0 + """ in C:\\N')
    text = script.text(catching.caught(tmp_path, catching.LAST), outcome, [], "", 60)
    with contextlib.redirect_stdout(None):
        exec(text, names := {})
    assert "C:\\N" in names["__doc__"]
