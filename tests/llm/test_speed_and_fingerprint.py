"""`llm-speed` and the fingerprint on every real build, and on Vulkan over lavapipe."""

import pytest

from apufleet_checks.llm import models
from tests.support.local_runs import cases_of, run_locally, verdicts_of
from tests.support.planted_llama import llama_folder
from tests.support.programs import ROOT, real_program
from tests.support.waiting import wait_for


def mesa(version):
    return real_program("llm", f"mesa-{version}/share/vulkan/icd.d")


@pytest.mark.parametrize(
    ("build", "back_ends"),
    [(7327, "blas,cpu"), (8224, "blas,cpu,vulkan"), (9222, "blas,cpu,vulkan")],
)
def test_each_build_runs_with_the_settings_that_it_is_given(tmp_path, build, back_ends):
    folder = llama_folder(build)
    status, job = run_locally(tmp_path, "llm-speed", "--llama-cpp", folder, python=None)
    assert (status, list(verdicts_of(job).values())) == (0, ["pass", "pass"]), job["reason"]
    for flag in ("-fa 1", "-mmp 0", "-dev none", "-t 1"):
        assert flag in cases_of(job)["llm-speed/small/prompt"]["details"]["flags"]
    assert job["attempts"][0]["fingerprint"]["components"]["llama.cpp.backend"] == back_ends


@pytest.mark.timeout(900)
def test_generation_is_timed_on_vulkan(tmp_path):
    models.write(models.MODELS["dense-q4_k"], model := tmp_path / "tiny.gguf")
    (config := tmp_path / "agent.toml").write_text(
        f'[runtimes.default]\nllama_cpp = "{llama_folder()}"\nmodel = "{model}"\n'
        f'[runtimes.default.env]\nVK_DRIVER_FILES = "{mesa("26.2.3")}"\n'
        f'MESA_SHADER_CACHE_DIR = "{ROOT}/.tools/shaders"\nGGML_VK_VISIBLE_DEVICES = 0\n'
        "GGML_VK_DISABLE_COOPMAT = 1\nGGML_VK_DISABLE_COOPMAT2 = 1\n"
    )
    asked = ("--device", "gpu", "--case", "*/generate", "--param", "generate=4")
    status, job = run_locally(tmp_path, "llm-speed", "--config", config, *asked, python=None)
    assert (status, verdicts_of(job)) == (0, {"llm-speed/own-model/generate": "pass"}), job[
        "reason"
    ]
    assert "-dev Vulkan0" in job["cases"][0]["details"]["flags"]


def test_an_upgrade_of_mesa_is_a_change_of_stack(fleet, tmp_path):
    (drivers := tmp_path / "icd.d").symlink_to(mesa("26.1.6"))
    collector, env = fleet.collector(), {"VK_DRIVER_FILES": str(drivers)}
    fleet.agent("halo", collector, "--llama-cpp", llama_folder(), python=None, env=env)
    with collector.client() as client:
        client.wait(client.submit("probe", all=True))
        assert "26.1.6" in collector.cli("stacks").stdout
        drivers.unlink()
        drivers.symlink_to(mesa("26.2.3"))
        client.wait(client.submit("probe", all=True))
    wait_for(lambda: "mesa 26.1.6 -&gt; 26.2.3" in collector.get("/hosts/halo")[1], "the change")
