"""`apufleet-agent verify`, and a site's script as a check, with real torch."""

import json
import re
import subprocess
import sys

import pytest

from apufleet_agent.simulation import SimulatedHost
from tests.support.fleet import run
from tests.support.local_runs import cases_of, run_locally
from tests.support.planted import AFTER_MM, PlantedPython
from tests.support.programs import ROOT

PROGRAM = """
import os, sys
assert "torch" not in sys.modules and __name__ == "__main__"
import torch, sibling
assert os.path.isabs(__file__); print("got", sys.argv[1:], os.environ["APUFLEET_OWN"])
x = torch.randn(16, 32)
torch.nn.functional.linear(x, x).softmax(-1)
"""


def verify(tmp_path, program, *options, python=sys.executable):
    (script := tmp_path / "my program.py").write_text(program)
    (tmp_path / "sibling.py").touch()
    options = ["--python", python, "--device", "cpu", *options]
    return run(
        "apufleet-agent", "verify", *options, "--", script, "--json", env={"APUFLEET_OWN": "7"}
    )


def test_a_program_runs_as_it_is_and_passes(tmp_path):
    done = verify(tmp_path, PROGRAM, "--output", tmp_path / "report.md")
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.startswith("got ['--json'] 7\n")
    assert "PASS: 2 passed" in done.stdout
    assert "torch" in (tmp_path / "report.md").read_text()


@pytest.mark.parametrize(
    ("harm", "said"),
    [
        ("out[5] = 0", "16 of 256 elements wrong"),
        ("segfault()", "died of SIGSEGV"),
        ("raise RuntimeError('HIP error: invalid device function')", "it raised RuntimeError"),
    ],
)
def test_a_bad_kernel_fails_with_the_users_line(tmp_path, harm, said):
    done = verify(
        tmp_path, PROGRAM, "--json", python=PlantedPython(tmp_path / "bad", AFTER_MM % harm)
    )
    first = json.loads(done.stdout)["cases"][0]
    assert (done.returncode, first["id"]) == (1, "verify/mm/fp32"), done.stderr
    assert said in first["message"]
    assert "my program.py:7: torch.nn.functional.linear(x, x)" in first["details"]["line"]


@pytest.mark.parametrize(
    ("program", "said"),
    [
        ("print(1)", "did not import torch"),
        ("import torch; torch.ones(3).bernoulli()", "nothing was judged"),
        ("import torch; torch.ones(3).half().clone()", "nothing was judged"),
        ("import torch; x = torch.ones(2, 2).exp(); x.add_(x.T)", "exited with 1"),
        ("import torch; x = torch.ones(2, 3).exp(); x @ x", "exited with 1"),
    ],
)
def test_what_judges_nothing_or_fails_by_itself_is_an_error(tmp_path, program, said):
    done = verify(tmp_path, program, "--json")
    assert (done.returncode, said in json.loads(done.stdout)["reason"]) == (3, True)


def test_a_missing_script_is_wrong_usage():
    done = run("apufleet-agent", "verify", "--python", sys.executable, "--", "none.py")
    assert (done.returncode, "there is no script 'none.py'" in done.stderr) == (2, True)


@pytest.mark.parametrize(("harm", "status"), [("pass", 0), ("out[5] = 0", 1)])
def test_the_manuals_script_is_a_check(tmp_path, harm, status):
    manual = (ROOT / "docs/guides/your-program.md").read_text()
    (config := tmp_path / "agent.toml").write_text(re.search("```toml\n(.*?)```", manual, re.S)[1])
    program = "import sys, torch\nassert sys.argv[1] == '--steps'\nx = torch.randn(9, 9)\nx @ x\n"
    (tmp_path / "generate.py").write_text(program)
    python = PlantedPython(tmp_path / "stack", AFTER_MM % harm)
    found, job = run_locally(tmp_path, "images", "--config", config, python=python)
    case = cases_of(job)["images/calls"]
    assert found == status, case
    assert (
        "generate.py:4: x @ x" in case["details"]["line"] if status else "1 distinct" in str(case)
    )


@pytest.mark.slow
def test_a_script_that_needs_the_programs_own_tensors_says_that_it_holds_them(tmp_path):
    python = PlantedPython(tmp_path / "stack", AFTER_MM % "out += 9 * (args[0] == 42).sum().gt(20)")
    program = "import torch\nx = torch.full([64, 64], 42.0)\nx[::2] = -1\nx @ torch.randn(64, 8)"
    done = verify(tmp_path, program, "--repro", tmp_path / "out", python=python)
    assert done.returncode == 1
    assert "values of your program's tensors" in done.stdout
    assert {path.name for path in (tmp_path / "out").iterdir()} == {
        *("repro.py", "inputs.pt", "report.md")
    }
    script = [tmp_path / "out/repro.py"]
    assert [
        subprocess.run([each, *script]).returncode for each in (python.path, sys.executable)
    ] == [1, 0]


@pytest.mark.slow
def test_a_script_shows_the_crash_itself_under_the_programs_variables(tmp_path):
    fault = "os.getenv('MIOPEN_DEBUG_X') and segfault()"
    python = PlantedPython(tmp_path / "stack", AFTER_MM.replace('"mm"', '"_embedding_bag"') % fault)
    python_code = (tmp_path / "stack/sitecustomize.py").read_text()
    (tmp_path / "stack/sitecustomize.py").write_text(
        python_code.replace("out.dtype", "out[0].dtype")
    )
    program = """
import contextlib, os
os.environ["MIOPEN_DEBUG_X"] = "0"
import torch
with contextlib.suppress(RuntimeError):
    torch.ones(3, 4) @ torch.ones(5, 6)
torch.nn.EmbeddingBag(40, 8)(torch.arange(32), torch.tensor([0, 9, 20, 30]))
"""
    done = verify(tmp_path, program, "--repro", tmp_path / "out", python=python)
    assert "_embedding_bag crashes with SIGSEGV" in " ".join(done.stdout.split())
    assert "does not reproduce" not in done.stdout
    assert subprocess.run([sys.executable, tmp_path / "out/repro.py"]).returncode == 0
    assert subprocess.run([python.path, tmp_path / "out/repro.py"]).returncode < 0


def test_a_call_that_has_reset_the_gpu_is_not_run_again(tmp_path):
    host = SimulatedHost(tmp_path / "root")
    line = f"3,900,3600000000,-;amdgpu {host.gpu.pci}: amdgpu: GPU reset begin!"
    harm = f"print({line!r}, file=open('{host.root}/dev/kmsg', 'a'), flush=True); segfault()"
    python, out = PlantedPython(tmp_path / "stack", AFTER_MM % harm), tmp_path / "out"
    done = verify(tmp_path, PROGRAM, "--json", "--repro", out, "--root", host.root, python=python)
    assert "only with --allow-reset" in json.loads(done.stdout)["cases"][0]["details"]["repro"]
    assert (host.root / "dev/kmsg").read_text().count("GPU reset begin") == 1


@pytest.mark.slow
def test_a_module_is_run_and_its_compiled_regions_are_named(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import torch\nx = torch.ones(8) * 2\ntorch.compile(lambda y: y.sin(), backend='eager')(x)"
    )
    options = ["--python", sys.executable, "--device", "cpu", "--verbose", "--", "-m", "mine"]
    done = run("apufleet-agent", "verify", *options, env={"PYTHONPATH": str(tmp_path)})
    assert (done.returncode, "compile" in done.stdout) == (0, True), done.stdout
