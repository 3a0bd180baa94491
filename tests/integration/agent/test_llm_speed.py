"""`llm-speed` through llama-bench: a real one on the CPU, and a stand-in for a GPU."""

import dataclasses

import pytest

from apufleet.parameters import values_for
from apufleet_agent.config import catalogue
from apufleet_checks.cases import MIB, Failure, Plan, Skip, Trial, Untestable
from apufleet_checks.llm import models, speed
from tests.support.planted_llama import llama_folder
from tests.support.stand_in_llama import RADEON, newer_build, script, target
from tests.support.waiting import wait_for

HALO = {"0000:c5:00.0": {"gfx_target": "gfx1151", "memory_clock_hertz": 10**9}}
BESIDE = HALO | {"0000:03:00.0": {"gfx_target": "gfx1100", "memory_clock_hertz": 10**9}}


def run_case(build, phase="generate", device="gpu", chips=HALO, **more):
    (check,) = (each for each in catalogue.describe().checks if each.name == "llm-speed")
    plan = Plan(values_for(check, {}, device), device != "cpu", 1, target=build)
    plan = dataclasses.replace(plan, host={"chips": chips}, **more)
    (case,) = (each for each in speed.cases(plan) if each.name.endswith(phase))
    (opened,) = build.open_devices(device, plan, lambda: None)
    case.run(trial := Trial(plan, case.name, opened, lambda: None))
    return trial, {each["name"]: each["value"] for each in trial.measurements}


def test_a_newer_build_gets_its_own_flags(tmp_path):
    trial, figures = run_case(target(tmp_path, newer_build(tmp_path)))
    assert (trial.case_id, trial.device.pci_slot) == ("llama-7b/generate", "0000:c5:00.0")
    assert trial.details["flags"] == "-p 0 -n 128 -dev Vulkan0 -ngl 999 -fa on -lm none -r 5"
    assert list(figures) == ["throughput", "best_time", "median_time", "peak_share"]
    assert figures["throughput"] == pytest.approx(50)
    assert figures["peak_share"] == pytest.approx(50 / 68.9, rel=0.01)
    assert trial.timed[1] - trial.timed[0] == pytest.approx(5 * 128 / 50)


@pytest.mark.parametrize(
    ("changes", "ending", "words"),
    [
        ("flash=-1", Untestable, "was given -fa on, and ran with flash_attn -1"),
        ("device=auto", Untestable, 'ran with devices "auto"'),
        ("load=null", Untestable, "ran with load_mode null"),
        ("log='CPU model buffer size = 3647.87 MiB'", Untestable, "fell back from Vulkan0"),
        ("rate=70", Untestable, "above the 68.86 that this chip's 256 GB/s allow"),
        ("rate=-1", Untestable, "was to give 5 times"),
        ("status=0", Untestable, "was to print one result"),
        ("status=1 log=ErrorOutOfDeviceMemory", Skip, "out of memory"),
        ("status=139", Failure, "llama-bench died of SIGSEGV"),
    ],
)
def test_a_run_that_is_not_as_asked_gives_no_figure(tmp_path, changes, ending, words):
    with pytest.raises(ending, match=words):
        run_case(target(tmp_path, newer_build(tmp_path, changes)))


@pytest.mark.parametrize(
    ("gpu", "chips", "known"),
    [
        (RADEON, BESIDE, True),
        ("AMD Radeon Graphics", HALO, True),
        ("AMD Radeon Graphics", BESIDE, False),
        ("NVIDIA GeForce RTX 5090", HALO, False),
    ],
)
def test_the_ceiling_is_only_for_a_chip_that_is_known(tmp_path, gpu, chips, known):
    _, figures = run_case(target(tmp_path, newer_build(tmp_path, gpu=gpu)), chips=chips)
    assert ("peak_share" in figures) == known


def test_what_does_not_fit_or_is_not_there_is_skipped(tmp_path):
    build = target(tmp_path, newer_build(tmp_path))
    with pytest.raises(Skip, match="of GPU memory, and the job's budget is 4,000 MiB"):
        run_case(build, gpu_budget=4000 * MIB)
    (tmp_path / "llama-bench").unlink()
    with pytest.raises(Skip, match="there is no "):
        run_case(build)


def test_the_owners_model_takes_the_place_of_ours(tmp_path):
    build = target(tmp_path, llama_folder(), model=(path := tmp_path / "mine.gguf"))
    with pytest.raises(Untestable, match="cannot be read: No such file"):
        run_case(build, device="cpu")
    models.write(models.MODELS["moe-q4_k"], path)
    trial, figures = run_case(build, "prompt", "cpu")
    assert (trial.case_id, trial.message) == ("own-model/prompt", "mine.gguf")
    assert f"model=mine.gguf bytes={path.stat().st_size}" in trial.definition
    assert figures["throughput"] == pytest.approx(32 / figures["best_time"])


def test_a_model_that_only_the_launcher_sees_is_measured_there(tmp_path):
    for part in (1, 2):
        script(tmp_path / f"far/big-0000{part}-of-00002.gguf", "four")
    launcher = ["env", "-C", tmp_path / "far"]
    folder = newer_build(tmp_path)
    build = target(tmp_path, folder, launcher=launcher, model="big-00001-of-00002.gguf")
    assert run_case(build)[0].definition.endswith("bytes=8")
    with pytest.raises(Untestable, match=r"is not found where llama\.cpp runs"):
        run_case(target(tmp_path, folder, launcher=launcher, model="other.gguf"))


def test_a_slower_build_is_a_finding_that_names_it(fleet, tmp_path):
    folder, collector = newer_build(tmp_path / "build"), fleet.collector()
    (config := tmp_path / "agent.toml").write_text('idle.aftermath = "0"')
    fleet.agent("halo", collector, "--config", config, "--llama-cpp", folder, python=None)
    with collector.client() as client:

        def benchmark():
            return client.submit("llm-speed", all=True, cases=["*/generate"])[0]

        client.wait([benchmark() for _ in range(5)])
        newer_build(folder, "rate=30")
        benchmark()
        [finding] = wait_for(lambda: list(client.findings()), "the finding")
    assert finding.cases[0].change == pytest.approx(-0.4)
    assert finding.cause.summary.startswith("llama.cpp ")
    assert "30 tokens/s" in collector.cli("history", "llm-speed").stdout
    assert "baseline, 50 tokens/s" in collector.get("/hosts/halo")[1]
    metrics = collector.metrics()
    assert 'apufleet_benchmark_value{case="llm-speed/small/generate"' in metrics
    assert 'llama_cpp="' in metrics.replace('llama_cpp=""', "")
