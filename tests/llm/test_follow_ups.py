"""Scripts and workarounds for failures of `llm`, on real builds."""

import pytest

from tests.support import repros
from tests.support.local_runs import cases_of, run_locally
from tests.support.planted_llama import llama_folder, planted


def details(tmp_path, folder, case, *options):
    arguments = ["llm", "--llama-cpp", folder, "--case", case, *options]
    status, job = run_locally(tmp_path, *arguments, python=None)
    assert status == 1
    return cases_of(job)[f"llm/{case}"]["details"]


@pytest.mark.parametrize(
    ("fault", "case", "build"),
    [
        ("weights", "moe-f16/flash", 7327),
        ("stale micro-batch", "dense-f16/micro-batches", 8224),
        ("swapped slots", "dense-f16/parallel", 9222),
        ("crash", "dense-q4_k/flash", 9222),
        ("hang", "dense-f16/flash", 9222),
    ],
)
def test_the_script_fails_under_the_fault_alone(tmp_path, fault, case, build):
    folder, out = planted(tmp_path / "build", fault, build=build), tmp_path / "out"
    said = details(tmp_path, folder, case, "--repro", out, "--timeout", "10s")["repro"]
    assert "the script" not in said
    assert repros.run_shell(out / "repro.sh", folder).returncode == 1
    assert repros.run_shell(out / "repro.sh", llama_folder(build)).returncode == 0


def test_a_fault_of_flash_attention_is_cured_by_its_flag(tmp_path):
    found = details(tmp_path, planted(tmp_path / "b", "flash"), "dense-f16/flash", "--workarounds")
    assert found["workarounds"].splitlines()[1:] == ["llama-server -fa off"]
