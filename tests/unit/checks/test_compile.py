"""The `compile` check, with the real compiler and with a stand-in for a GPU's graphs."""

import subprocess
import time

import pytest
import torch
from torch._inductor import config

from apufleet_checks import devices
from apufleet_checks.cases import Failure, Skip, Trial
from apufleet_checks.compiled import Compiled
from tests.support.local_runs import cases_of, run_locally
from tests.support.planted import PlantedPython
from tests.support.programs import program
from tests.support.trials import measured, plan_for, run_case


def tanh_as_sine(graph):
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.tanh.default):
        node.target = torch.ops.aten.sin.default


@pytest.mark.slow
def test_a_compiler_that_mistranslates_an_op_fails(tmp_path, monkeypatch):
    program("g++")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    with config.patch(post_grad_custom_post_pass=tanh_as_sine), pytest.raises(Failure) as raised:
        run_case("compile/inductor/mlp/fp32")
    assert raised.value.result == "output"


@pytest.mark.parametrize(
    ("setting", "reason"),
    [("CXX=/no/such/compiler", "No working C++ compiler"), ("TORCHDYNAMO_DISABLE=1", "off")],
)
def test_with_no_compiler_nothing_passes_or_fails(tmp_path, setting, reason):
    python = PlantedPython(tmp_path / "stack", shell=f"export {setting}")
    status, job = run_locally(tmp_path, "compile", "--case", "*/mlp", python=python)
    assert (status, job["tally"]["skipped"]) == (3, 2)
    assert reason in cases_of(job)["compile/inductor/mlp/fp32"]["message"]


@pytest.mark.parametrize("hangs", [False, True])
def test_a_compiler_at_work_shows_progress_and_a_hung_call_does_not(hangs):
    def problems(_):
        time.sleep(1.5) if hangs else subprocess.run(["sleep", "1.5"])
        return []

    beats = []
    trial = Trial(plan_for("compile"), "x", devices.CPU, lambda: beats.append(None))
    with pytest.raises(Skip):
        Compiled(problems, "fp32")(trial)
    assert (len(beats) <= 2) == hangs


@pytest.mark.parametrize("model", ["mlp", "cnn", "transformer"])
def test_a_graph_must_compute_afresh_when_it_is_replayed(monkeypatch, model):
    case = f"compile/graph/{model}/fp32"
    with pytest.raises(Skip, match="only a GPU"):
        run_case(case)
    monkeypatch.setattr(devices.Device, "is_gpu", True)
    monkeypatch.setattr(devices, "graphed", lambda function, samples: function)
    assert measured(run_case(case))["tolerance_used"] < 1

    def stale(function, samples):
        return lambda **_: function(**samples)

    monkeypatch.setattr(devices, "graphed", stale)
    with pytest.raises(Failure, match="output has"):
        run_case(case)
