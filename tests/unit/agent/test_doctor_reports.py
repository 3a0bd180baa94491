"""Hosts like those of public reports: their drivers, their memory and their copies of ROCm."""

import asyncio
import os

import pytest

from apufleet.specs import Step
from apufleet.v1.result_pb2 import VERDICT_FAIL, VERDICT_PASS
from apufleet_agent.config.runtimes import RuntimeConfig
from apufleet_agent.doctor import as_cases, capture, evaluation
from apufleet_agent.doctor.chip_packages import covers
from apufleet_agent.doctor.host_facts import read_host
from apufleet_agent.health import status_screen
from apufleet_agent.health.gathering import gather
from apufleet_agent.idleness.observer import Observer
from apufleet_agent.jobs.diagnosis import diagnose
from apufleet_agent.runtimes.runtime import Runtime
from apufleet_agent.simulation import GIB, SimulatedHost
from apufleet_agent.telemetry.sampler import Sampler
from apufleet_checks import inventory
from tests.unit.agent.test_doctor_rules import (
    DEVICE,
    DKMS,
    GFX1103,
    LEVEL,
    LIMIT,
    NO_CWSR,
    OVERRIDE,
    host_with,
    said,
    stack_with,
    wheels,
)

HSA, HIP = "libhsa-runtime64.so", "libamdhip64.so"
SITE = "/home/quokka/venv/lib/python3.12/site-packages"
SYSTEM = "opt/rocm/.info/version"
INSIDE = "proc/100/root"


@pytest.fixture(autouse=True)
def no_rocm_path(monkeypatch):
    monkeypatch.delenv("ROCM_PATH", raising=False)


def findings(host):
    return {finding.id: finding for finding in evaluation.on_host(host).findings}


def serving(root, *libraries, files=None, **more):
    """A host whose llama-server has mapped the libraries."""
    maps = "\n".join(f"7f10-7f20 r-xp 00000000 fc:01 77      {path}" for path in libraries)
    return host_with(
        root, clients=[(1, True)], files={"proc/100/maps": maps, **(files or {})}, **more
    )


def test_under_dkms_the_cure_is_to_remove_it_whatever_the_kernel(tmp_path):
    files = {
        **DKMS,
        "sys/module/amdttm/parameters/pages_limit": 62 * GIB // 4096,
        "proc/cmdline": "amdgpu.gttsize=126976 ttm.pages_limit=32505856",
    }
    host = host_with(tmp_path, kernel="6.17.0-20-generic", node=NO_CWSR, gtt=124, files=files)
    found = findings(host)
    assert "amdgpu-dkms and amdgpu-dkms-firmware" in found["dkms-driver"].fix
    assert found["wave-save"].severity == VERDICT_FAIL
    assert found["wave-save"].fix == found["dkms-driver"].fix
    assert "6.17" not in found["wave-save"].evidence


@pytest.mark.parametrize("kernel", ["6.14.0-1018-oem", "6.18.6-200.fc43.x86_64"])
def test_the_kernels_own_driver_with_124_gib_is_healthy(tmp_path, kernel):
    files = {"proc/cmdline": "amdgpu.gttsize=126976 ttm.pages_limit=32505856"}
    host = host_with(tmp_path, kernel=kernel, limit=124, gtt=124, files=files)
    assert not said(evaluation.on_host(host))


def test_a_large_carve_out_gets_the_figures_for_this_host(tmp_path):
    files = {"proc/meminfo": f"MemTotal: {31 * GIB // 1024} kB"}
    fix = findings(host_with(tmp_path, carve_out=96 * GIB, files=files))["large-carve-out"].fix
    assert "ttm.pages_limit=31457280, which gives the GPU about 120 GiB" in fix


def test_a_manual_level_is_told_by_a_busy_gpus_clock(tmp_path):
    built = SimulatedHost(tmp_path)
    built.write(LEVEL, "manual")
    built.gpu.set_load(busy=100, celsius=50, watts=25, megahertz=600)
    assert "600 of 2900" in findings(read_host(Sampler(tmp_path)))["performance-level"].evidence


@pytest.mark.parametrize(
    ("expected", "libraries", "files"),
    [
        ("old-rocm:warn", [f"/usr/lib/ollama/rocm/{HSA}.1.14.60303"], {}),
        ("old-rocm:warn", [f"/app/{HSA}.1", f"/app/{HIP}.7.0.70002"], {}),
        ("old-rocm:warn", [f"/app/{HSA}.1.18.0", f"/app/{HIP}.7.1.25404-6a1b2c"], {}),
        ("old-rocm:warn", [f"/opt/rocm/core-7.10/lib/{HSA}.1.18.0"], {}),
        ("old-rocm:warn", [f"/nix/store/a1b2-rocm-runtime-6.4.3/lib/{HSA}.1.15.0"], {}),
        ("old-rocm:warn", [f"/usr/lib/x86_64-linux-gnu/{HIP}.5.7.31921"], {}),
        ("old-rocm:warn", [f"/opt/rocm/lib/{HSA}.1.18.70101 (deleted)"], {SYSTEM: "7.2.1"}),
        ("old-rocm:?", [f"/opt/rocm/lib/{HSA}.1.18.0 (deleted)"], {SYSTEM: "7.2.1"}),
        ("old-rocm:?", [f"/usr/lib64/{HSA}.1.15.0", f"/usr/lib64/{HIP}.6.4.43484"], {}),
        ("old-rocm:?", [f"/srv/app-core-1.2/{HSA}.1"], {}),
        ("", [f"/srv/llama-rocm-6.4/{HIP}.7.15.26333-0000000"], {}),
        ("", [f"/opt/rocm-7.2.1/lib/{HSA}.1.18.70201", f"/old/{HIP}.6.4.60401"], {}),
        ("", ["/usr/lib/libvulkan_radeon.so"], {}),
        ("old-rocm:warn", [], {SYSTEM: "6.4.1-83"}),
        ("old-rocm:warn", [], {"opt/rocm/core-7.9/.info/version": "7.9.0"}),
        ("", [], {"opt/rocm/core/.info/version": "10.0.0", "opt/rocm-6.4.1/.info/version": "6.4"}),
        ("", [], {SYSTEM: "rubbish"}),
        ("amd-smi-blind:warn", [], {SYSTEM: "7.2.0"}),
        (
            "crashing-nightly:warn",
            [f"/opt/therock-dist-linux-gfx1151-7.14.0a20260612/lib/{HSA}.1.21.0"],
            {},
        ),
        # In a container, /opt/rocm is not the host's.
        (
            "old-rocm:warn",
            [f"/opt/rocm/lib/{HSA}.1"],
            {SYSTEM: "7.2.1", f"{INSIDE}/{SYSTEM}": "7.0"},
        ),
        ("", [f"/opt/rocm/lib/{HSA}.1"], {SYSTEM: "7.0.2", f"{INSIDE}/{SYSTEM}": "7.2.1"}),
        (
            "old-rocm:warn",
            [f"{SITE}/torch/lib/{HSA}"],
            {f"{INSIDE}{SITE}/torch-2.9.1+rocm6.4.dist-info/METADATA": ""},
        ),
        (
            "missing-kernels:warn",
            [f"{SITE}/_rocm_sdk_core/lib/{HSA}.1"],
            {
                f"{INSIDE}{SITE}/{name}-7.11.0.dist-info/METADATA": ""
                for name in ("rocm_sdk_core", "rocm_sdk_libraries_gfx110X_all")
            },
        ),
        ("missing-kernels:warn", [], {SYSTEM: "10.0.0", "opt/rocm/.kpack/blas_gfx1150.kpack": ""}),
        ("", [], {SYSTEM: "7.2.1", "opt/rocm/lib/rocblas/library/lazy_gfx11-generic.dat": ""}),
    ],
)
def test_a_copy_of_rocm(tmp_path, expected, libraries, files):
    host = serving(tmp_path, *libraries, files=files)
    assert said(evaluation.on_host(host)) == set(expected.split())


def test_an_old_copy_is_named_with_its_client_and_joins_the_runtimes_case(tmp_path):
    host = serving(tmp_path, f"/opt/rocm-7.1.1/lib/{HSA}.1.18.70101", files={SYSTEM: "7.1.1"})
    named = "ROCm 7.1.1 in /opt/rocm-7.1.1/lib used by llama-server (pid 100)"
    assert findings(host)["old-rocm"].evidence.startswith(named)
    step = Step("probe", False, "gpu", "", {}, {})
    stack = stack_with("2.9.1+rocm6.4", crashed=True)
    (case,) = as_cases.cases(host, stack, step, ["doctor/old-rocm"], ())
    assert (case.verdict, named in case.message) == (VERDICT_FAIL, True)


def test_rocm_path_and_links_are_followed_under_the_root(tmp_path, monkeypatch):
    host_with(tmp_path, files={"srv/a/.info/version": "7.0.2", "srv/b/.info/version": "7.1.0"})
    (tmp_path / "opt").mkdir()
    (tmp_path / "opt/rocm").symlink_to("/srv/a")
    monkeypatch.setenv("ROCM_PATH", "/srv/b/")
    assert [copy.version for copy in read_host(Sampler(tmp_path)).rocm] == ["7.0.2", "7.1.0"]


def test_a_pipe_in_place_of_a_version_file_is_not_opened(tmp_path):
    (tmp_path / "app/.info").mkdir(parents=True)
    os.mkfifo(tmp_path / "app/.info/version")
    (copy,) = serving(tmp_path, f"/app/lib/{HSA}.1").rocm
    assert (copy.place, copy.version) == ("/app/lib", "")


@pytest.mark.parametrize(("variable", "expected"), [("A", {"missing-kernels"}), (OVERRIDE, set())])
def test_another_chips_client_may_run_as_a_relative(tmp_path, variable, expected):
    files = {"app/rocblas/library/a_gfx1100.dat": "", "proc/100/environ": f"{variable}=11.0.0\0"}
    host = serving(tmp_path, f"/app/{HSA}.1", files=files, node=GFX1103)
    assert set(findings(host)) == expected


def test_a_capture_keeps_the_version_and_not_the_path(tmp_path):
    serving(tmp_path / "live", f"{SITE}/torch/lib/{HSA}.1.15.60401")
    contents, _ = capture.gather(tmp_path / "live")
    assert "quokka" not in repr(contents)
    for path, content in contents.items():
        (tmp_path / "copy" / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "copy" / path).write_bytes(content)
    assert "6.4.1" in findings(read_host(Sampler(tmp_path / "copy")))["old-rocm"].evidence


def test_a_strix_point_with_only_strix_halos_libraries(tmp_path):
    host = host_with(tmp_path, node=("110501", "110500"))
    parts = wheels("rocm-sdk-core", "rocm-sdk-libraries-gfx1151")
    stack = stack_with(built="gfx1150", parts=parts, ran=False)
    worst = evaluation.on_runtime(host, stack).findings[0]
    assert (worst.id, worst.severity) == ("missing-kernels", VERDICT_FAIL)
    assert "torch[device-gfx1150]" in worst.fix


@pytest.mark.parametrize(
    ("name", "inside", "outside"),
    [
        ("gfx110X-all", "gfx1103", "gfx1151"),
        ("gfx110x-dgpu", "gfx1102", "gfx1103"),
        ("gfx94x-dcgpu", "gfx942", "gfx950"),
        ("gfx950-dcgpu", "gfx950", "gfx942"),
        ("gfx115x", "gfx1150", "gfx1100"),
        ("gfx11", "gfx1151", "gfx1201"),
        ("gfx12-0", "gfx1201", "gfx1250"),
    ],
)
def test_a_familys_name(name, inside, outside):
    assert (covers(name, inside), covers(name, outside)) == (True, False)


def test_the_worker_reads_which_device_packages_torch_asks_for(tmp_path, monkeypatch):
    for name in ("torch-2.13.0", "amd_torchvision_device_gfx1100-0.28.0"):
        (tmp_path / f"{name}.dist-info").mkdir()
    (tmp_path / "torch-2.13.0.dist-info/METADATA").write_text(
        'Requires-Dist: sympy\nRequires-Dist: amd-torch-device-gfx12-0==2.13.0; extra == "a"\n'
    )
    monkeypatch.setattr(inventory, "torch_directory", lambda: tmp_path / "torch")
    assert inventory.device_packages() == {
        "package.amd-torchvision-device-gfx1100": "0.28.0",
        "torch.device_packages": "amd-torch-device-gfx12-0",
    }


def test_a_host_with_no_python_at_all_is_clean(tmp_path):
    SimulatedHost(tmp_path)
    runtime = Runtime("default", RuntimeConfig(str(tmp_path / "absent")), tmp_path, tmp_path, "a")
    evidence = gather(tmp_path, tmp_path)
    diagnosis = asyncio.run(diagnose(Sampler(tmp_path), [runtime], 60, evidence, (), guessed=True))
    assert (diagnosis.verdict, diagnosis.runtimes[0].not_examined) == (VERDICT_PASS, [])


SENSORS = [f"hwmon/hwmon4/{n}" for n in ("temp1_input", "power1_average", "power1_input")]
SENSORS += ["hwmon/hwmon4/freq1_input", "gpu_busy_percent", "vcn_busy_percent"]


@pytest.mark.parametrize(
    ("files", "shown", "named", "spared"),
    [
        ({"proc/meminfo": "MemTotal: 1048576 kB"}, "RAM 1 GiB", "MemAvailable", "TTM"),
        ({"proc/meminfo": ""}, "carve-out 512 MiB, GTT 117 GiB, TTM", "MemTotal", "TTM"),
        ({DEVICE + "mem_info_gtt_used": ""}, "150 MiB in carve-out", "gtt_used", "vram"),
        ({LIMIT: ""}, "GTT 117 GiB", "TTM limit", "meminfo"),
        ({LEVEL: ""}, "package 9 W", "performance level", "hwmon"),
        ({DEVICE + name: "" for name in SENSORS}, "level auto", "hwmon", "level"),
        ({DEVICE + n: "" for n in ("gpu_metrics", SENSORS[0])}, "9 W", "temperature", "power"),
    ],
)
def test_status_shows_the_rest_and_names_what_is_missing(tmp_path, files, shown, named, spared):
    host_with(tmp_path, files=files)
    sample = (sampler := Sampler(tmp_path)).sample()
    evidence = gather(tmp_path, tmp_path)
    rows = status_screen.rows(sample, sample, sampler.blind_spots(sample), evidence, "idle")
    assert shown in "\n".join(map(" ".join, rows))
    unseen = " ".join(text for title, text in rows if title == "not seen")
    assert (named in unseen, spared in unseen) == (True, False)


@pytest.mark.parametrize(
    ("names", "named"),
    [(["mem_info_vram_used"], "mem_info_vram_used"), (["gpu_metrics", *SENSORS[1:3]], "power")],
)
def test_an_unknown_state_names_the_value_that_it_lacks(tmp_path, names, named):
    host_with(tmp_path, files={DEVICE + name: "" for name in names})
    assert Observer(Sampler(tmp_path)).observe().unreadable == f"the GPU's {named} cannot be read"
