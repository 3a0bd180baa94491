"""`llm` on three builds of llama.cpp, and through its Vulkan back end on Mesa's lavapipe."""

import json

import pytest

from tests.support.local_runs import run_locally, verdicts_of
from tests.support.planted_llama import llama_folder, planted
from tests.support.programs import ROOT, real_program

# Compiling for lavapipe takes minutes, so the shaders are kept from run to run.
SHADERS = ROOT / ".tools/shaders"


@pytest.mark.parametrize("build", [7327, 8224, 9222])
def test_each_build_passes(tmp_path, build):
    status, job = run_locally(tmp_path, "--llama-cpp", llama_folder(build), python=None)
    verdicts = {name: each for name, each in verdicts_of(job).items() if name.startswith("llm")}
    assert (status, set(verdicts.values())) == (0, {"pass"}), job["reason"]
    assert {name.partition("/")[0] for name in verdicts} == {"llm", "llm-speed"}


def on_lavapipe(tmp_path, folder, *arguments):
    (driver,) = real_program("llm", "mesa-26.2.3/share/vulkan/icd.d").glob("lvp*")
    env = {"VK_DRIVER_FILES": driver, "MESA_SHADER_CACHE_DIR": SHADERS}
    env |= {"GGML_VK_VISIBLE_DEVICES": 0, "GGML_VK_DISABLE_COOPMAT": 1}
    env |= {"GGML_VK_DISABLE_COOPMAT2": 1}
    lines = [f"env.{name} = {json.dumps(str(value))}" for name, value in env.items()]
    config = tmp_path / "agent.toml"
    config.write_text("\n".join(["[runtimes.vulkan]", f'llama_cpp = "{folder}"', *lines]))
    options = ("--config", config, "--device", "gpu")
    return run_locally(tmp_path, *arguments, *options, python=None, timeout=3000)


@pytest.mark.timeout(3000)
def test_the_vulkan_back_end_passes(tmp_path):
    status, job = on_lavapipe(tmp_path, llama_folder(), "llm", "--param", "rounds=2")
    assert (status, set(verdicts_of(job).values())) == (0, {"pass"}), job["reason"]
    assert {case["device"] for case in job["cases"]} == {"gpu:0"}


@pytest.mark.timeout(3000)
def test_damage_on_vulkan_alone_is_put_down_to_the_gpu(tmp_path):
    folder = planted(tmp_path / "bin", "rope", on_cpu=False)
    status, job = on_lavapipe(tmp_path, folder, "llm", "--case", "dense-f16/flash")
    assert (status, job["cases"][0]["details"]["blame"]) == (1, "gpu")
