"""Each rule fires on its fault, and stays quiet on a healthy host and on its look-alikes."""

import dataclasses
import errno
from pathlib import Path

import pytest

from apufleet.specs import Step
from apufleet.v1.result_pb2 import VERDICT_FAIL, VERDICT_PASS, CaseResult
from apufleet.verdicts import verdict_name
from apufleet_agent.doctor import as_cases, evaluation
from apufleet_agent.doctor.facts import Access, Stack
from apufleet_agent.doctor.hints import FIRST_TENSOR, HINTS, hint_for
from apufleet_agent.doctor.host_facts import read_host
from apufleet_agent.simulation import GIB, SimulatedHost
from apufleet_agent.telemetry.sampler import Sampler
from apufleet_checks import access
from apufleet_checks.upstream.known_faults import KNOWN_FAULTS

NODE = "sys/class/kfd/kfd/topology/nodes/2/properties"
LIMIT = "sys/module/ttm/parameters/pages_limit"
CWSR_OFF = {"sys/module/amdgpu/parameters/cwsr_enable": 0}
OVERRIDE = "HSA_OVERRIDE_GFX_VERSION"
NO_CWSR = ("cwsr_size", "other")
GFX1103 = ("110501", "110003")
DKMS = {"sys/module/amdgpu/version": "6.16.13", "sys/module/amdgpu/taint": "OE"}
DEVICE = "sys/class/drm/card1/device/"
LEVEL = DEVICE + "power_dpm_force_performance_level"
PROFILE = "sys/firmware/acpi/platform_profile"
BANK = "sys/class/kfd/kfd/topology/nodes/2/mem_banks/0/properties"
UNBOUND = {
    "sys/bus/pci/devices/0000:03:00.0/vendor": "0x1002",
    "sys/bus/pci/devices/0000:03:00.0/class": "0x038000",
}


def host_with(
    root, carve_out=GIB // 2, kernel=None, mes=None, node=None, files=None, limit=None, gtt=None,
    used=None, watts=None, traffic=600, clients=(), hidden=0, gpu=True,
):  # fmt: skip
    """Sizes are in GiB, and each client is (GiB of GTT, whether it uses KFD)."""
    built = SimulatedHost(root, carve_out)
    if kernel:
        built.write("proc/sys/kernel/osrelease", kernel)
    if mes is not None:
        built.gpu.write("fw_version/mes_fw_version", mes)
    if node:
        built.write(NODE, (root / NODE).read_text().replace(*node))
    if limit:
        built.write(LIMIT, limit * GIB // 4096)
    if gtt:
        built.gpu.write("mem_info_gtt_total", gtt * GIB)
    if used:
        built.gpu.set_memory(vram=500 << 20, gtt=used * GIB)
    if watts:
        built.gpu.set_load(busy=100, celsius=60, watts=watts, megahertz=2900, dram_reads=traffic)
    for pid, (size, kfd) in enumerate(clients, 100):
        built.add_process(pid, "llama-server", gtt=size * GIB, kfd=kfd)
        built.write(f"proc/{pid}/environ", b"TOKEN=hunter2\0")
    for path, content in (files or {}).items():
        built.write(path, content)
    if not gpu:
        built.gpu.remove()
    host = read_host(Sampler(root))
    if hidden:
        clients = dataclasses.replace(host.sample.clients, hidden=hidden)
        host = dataclasses.replace(host, sample=dataclasses.replace(host.sample, clients=clients))
    return host


def stack_with(
    torch="2.13.0+rocm10.0.0", built="gfx1100 gfx1151", env=None, ran=True, crashed=False,
    total=117, free=100, kfd="", render="", denied=(), parts=None,
):  # fmt: skip
    components = {"torch": torch, "hip": "7.1.26315", "aotriton": "0.12.50", **(parts or {})}

    def passed(name, **details):
        return CaseResult(id=name, device="gpu:0", verdict=VERDICT_PASS, details=details)

    results = [passed("probe/versions", architectures=built)]
    results += [passed("probe/device", total_memory=str(total * GIB), free_memory=str(free * GIB))]
    if crashed:
        results += [CaseResult(id="probe/kernel", device="gpu:0", details={"signal": "SIGSEGV"})]
    elif ran:
        results += [passed("probe/kernel")]
    return Stack(components, env or {}, Access(kfd, {"renderD128": render}, denied), results)


def llama_with(
    back_ends="cpu,vulkan",
    driver="radv",
    seen="",
    env=None,
    kfd="",
    render="",
    parts=None,
    listed="",
):
    """`seen` is the name of the GPU that the probe opened."""
    components = {"llama.cpp": "0123456789ab", "llama.cpp.backend": back_ends, **(parts or {})}
    components |= {"vulkan.driver": driver} if "vulkan" in back_ends else {}
    opened = CaseResult(
        id="probe/device",
        device="gpu:0",
        verdict=VERDICT_PASS,
        details={"name": seen, "listed": listed},
    )
    access = Access(kfd, {"renderD128": render}, ())
    return Stack(components, env or {}, access, [opened] if seen else [])


def case(expected, **fault):
    return pytest.param(expected, fault, id=f"{expected or 'quiet'}-{'-'.join(fault)}")


def capped(megahertz):
    table = f"OD_SCLK:\n0:    600Mhz\n1:    {megahertz}Mhz\nOD_RANGE:\nSCLK:   600Mhz    2900Mhz"
    return {LEVEL: "manual", DEVICE + "pp_od_clk_voltage": table}


def wheels(*names):
    return {f"package.{name}": "10.0.0" for name in names}


HOSTS = [
    case(""),
    *(case("large-carve-out:warn", carve_out=size * GIB) for size in (64, 96)),
    case("large-carve-out:warn", carve_out=32 * GIB, limit=88, gtt=88),
    *(case("", carve_out=size * GIB) for size in (2, 16)),
    case("", carve_out=96 * GIB, node=GFX1103),
    case("dkms-driver:warn", files=DKMS, kernel="6.8.0-100-generic"),
    case("dkms-driver:warn", files={"sys/module/amdkcl/refcnt": 4}),
    case("", files=DKMS, node=("110501", "120001")),
    case("", files={**DKMS, "sys/module/amdgpu/taint": ""}),
    case("dkms-driver:warn wave-save:fail", files=DKMS, node=NO_CWSR, kernel="6.19.0"),
    case("dkms-driver:warn wave-save:?", files=DKMS, node=("simd_count", "x"), kernel="6.8.0"),
    case("dkms-driver:warn", files=DKMS, kernel="7.0.1", clients=[(20, False)]),
    case("dkms-driver:warn large-carve-out:warn", files=DKMS, carve_out=96 * GIB, kernel="6.8.0"),
    case(
        "dkms-driver:warn large-carve-out:warn carve-out-unused:warn",
        files={**DKMS, BANK: f"size_in_bytes {15 * GIB}"},
        carve_out=96 * GIB,
    ),
    *(
        case("performance-level:warn", files={LEVEL: level})
        for level in ("low", "profile_standard", "profile_min_sclk", "profile_min_mclk")
    ),
    *(case("", files={LEVEL: level}) for level in ("high", "profile_peak", "manual")),
    case("performance-level:warn", files=capped(1000)),
    case("", files=capped(2600)),
    case("performance-level:?", files={LEVEL: ""}),
    *(case("power-profile:warn", files={PROFILE: name}) for name in ("low-power", "quiet")),
    case("", files={PROFILE: "performance"}),
    case("no-driver:fail", files=UNBOUND, gpu=False),
    case("no-driver:warn", files=UNBOUND),
    case("mes-firmware:fail", mes="0x00000083"),
    case("", mes="0x00000083", node=GFX1103),
    case("mes-firmware:?", mes=""),
    case("wave-save:fail", node=NO_CWSR, kernel="6.17.0-14-generic"),
    case("wave-save:fail", node=("19185664", "19169280")),
    case("wave-save:warn", node=NO_CWSR, kernel="6.14.0-1018-oem"),
    case("wave-save:warn", node=NO_CWSR, kernel="6.12.1", files=CWSR_OFF),
    case("wave-save:warn", node=("simd_count", "x"), kernel="6.12.1"),
    case("wave-save:?", node=("simd_count", "x")),
    case("", kernel="5.14.0-backported"),
    case("wave-save-off:warn", files=CWSR_OFF),
    case("busy-while-idle:warn", watts=33, clients=[(1, True), (1, True)]),
    case("stalled-queue:warn", watts=42, clients=[(1, True)]),
    case("", watts=54, traffic=47_000, clients=[(1, True)]),
    case("", watts=120, clients=[(1, True), (1, True)]),
    case(
        "managed-memory:warn",
        clients=[(1, True)],
        files={"proc/100/environ": b"A=1\0GGML_CUDA_ENABLE_UNIFIED_MEMORY=0\0"},
    ),
    *(
        case(expected, clients=[(1, True)], files={"proc/100/environ": f"{OVERRIDE}={value}\0"})
        for expected, value in [("client-override:warn", "11.0.0"), ("", "11.5.1")]
    ),
    case("vulkan-timeout:warn", kernel="7.0.1", clients=[(20, False)]),
    case("", kernel="7.0.1", clients=[(1, False)]),
    case("amdvlk:warn", files={"etc/vulkan/icd.d/amd_icd64.json": "{}"}),
    case("ttm-limit-low:warn", limit=62, gtt=62),
    case("ttm-limit-low:warn ttm-gtt-mismatch:warn gtt-above-ram:warn", limit=62, gtt=128),
    case("", limit=130, gtt=125),
    case("ttm-wrong-module:warn", files={"proc/cmdline": "amdttm.pages_limit=32505856"}),
    case("carve-out-unused:warn large-carve-out:warn", carve_out=96 * GIB, kernel="6.14.2"),
    case("ownerless-gtt:warn", used=40, clients=[(2, True)]),
    case("", used=40, clients=[(39, True)]),
    case("ownerless-gtt:?", used=40, hidden=3),
    case("", hidden=3),
]
MULTI_ARCH = {"package.rocm-sdk-libraries": "10.0.0"}
SDK = wheels("rocm-sdk-libraries", "rocm-sdk-device-gfx1151")
OFFERED = {"torch.device_packages": "amd-torch-device-gfx1151 amd-torch-device-gfx115x"}
RUNTIMES = [
    case(""),
    case("kfd-access:fail", kfd="closed", ran=False),
    case("render-access:fail", render="closed", ran=False),
    case("device-cgroup:fail", denied=["nodes/1/properties"]),
    case("torch-not-rocm:fail", torch="2.13.0+cpu", parts={"hip": ""}, ran=False),
    case("torch-not-rocm:warn", torch="2.13.0+cu130", parts={"hip": "", "cuda": "13.0"}),
    case("missing-kernels:fail", built="gfx1100 gfx1150", ran=False),
    case("", built="gfx90a:xnack- gfx11-generic", ran=False),
    case("", built="gfx1100"),
    case("missing-kernels:?", built="none", ran=False),
    case("missing-kernels:fail", parts=MULTI_ARCH, ran=False),
    case("", parts={**MULTI_ARCH, "package.rocm-sdk-device-gfx1151": "10.0.0"}),
    case("", parts={"package.rocm-sdk-libraries-gfx1151": "7.11.0"}),
    case("missing-kernels:fail", parts=wheels("rocm-sdk-libraries-gfx110x-all"), ran=False),
    case("missing-kernels:fail", parts=SDK | wheels("amd-torch-device-gfx1100"), ran=False),
    case("missing-kernels:fail", parts=SDK | wheels("amd-torch-device-gfx11"), ran=False),
    case("missing-kernels:fail", parts=SDK | OFFERED, ran=False),
    case("missing-kernels:warn", parts=SDK | OFFERED | wheels("amd-torch-device-gfx1151")),
    case("missing-kernels:warn", parts=SDK | wheels("amd-torchvision-device-gfx1201"), ran=False),
    case("", parts=SDK | OFFERED | wheels(*OFFERED["torch.device_packages"].split()), ran=False),
    case("", parts=SDK | wheels("rocm-sdk-libraries-gfx120x-all"), ran=False),
    case("", parts=wheels("amd-torch-device-gfx1151"), ran=False),
    case("gfx-override:fail", env={OVERRIDE: "11.0.0"}, ran=False),
    case("gfx-override:fail", env={f"{OVERRIDE}_1": "gfx1151"}, ran=False),
    case("gfx-override:warn", env={OVERRIDE: "11.0.0"}),
    case("", env={OVERRIDE: "11.5.1"}),
    *(case("old-rocm:warn", torch=f"2.9.1+rocm{v}") for v in ("6.4", "7.1.1", "7.9.0", "7.10.0a1")),
    *(case("", torch=f"2.11.0+rocm{v}") for v in ("7.2", "7.11.0", "7.14.0a20260608")),
    case("old-rocm:fail", torch="2.9.1+rocm7.1", crashed=True),
    case("old-rocm:?", torch="2.11.0"),
    case("crashing-nightly:warn", torch="2.11.0+rocm7.14.0a20260610"),
    case("norm-gradients:warn", torch="2.12.1+rocm7.2"),
    case("amd-smi-blind:warn", parts={"rocm.system": "7.2.0-43"}),
    case("allocator-settings:warn", env={"PYTORCH_ALLOC_CONF": "expandable_segments: True"}),
    case("allocator-settings:warn", env={"PYTORCH_HIP_ALLOC_CONF": "backend:malloc"}),
    case("", env={"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:False"}),
    case("aotriton-experimental:warn", parts={"aotriton": "0.11.2"}),
    case("", parts={"aotriton": "0.11.2"}, env={"TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL": "1"}),
    case("memory-capped:warn", total=62, free=60),
    case("free-above-total:warn", free=120),
]
KNOWN = [
    case("wide-attention:warn padded-average-pool:warn"),
    case("wide-attention:warn", torch="2.14.0a0+rocm7.15.0a20260701"),
    case("wide-attention:warn", torch="2.14.1+rocm10.1", parts={"aotriton": "unknown"}),
    case("wide-attention:warn padded-average-pool:warn", torch="2.11.0+rocm7.14.0"),
    case("padded-average-pool:warn", torch="2.12.0+rocm7.14.0", parts={"aotriton": "0.11.2"}),
    case("", torch="2.14.1+rocm10.1", parts={"aotriton": "0.11.2"}),
    case("", torch="2.13.0+cpu", parts={"hip": ""}),
]
HIP = {"back_ends": "cpu,hip", "parts": {"rocm": "7.2.3"}}
BOTH = {**HIP, "back_ends": "cpu,hip,vulkan", "seen": "Radeon 8060S"}
LLAMAS = [
    case(""),
    case("", **HIP),
    case("no-gpu-backend:fail", back_ends="blas,cpu"),
    case("no-gpu-backend:warn", back_ends="cpu,cuda", seen="NVIDIA GeForce RTX 5090"),
    case("no-gpu-backend:? no-gpu-driver:?", back_ends="unknown"),
    case("", back_ends="unknown", seen="Radeon 8060S"),
    case("no-gpu-driver:fail", driver="lavapipe"),
    case("no-gpu-driver:fail", back_ends="cpu", parts={"llama.cpp.unloadable": "it lacks libhip"}),
    case("no-gpu-driver:warn", driver="none", parts={"llama.cpp.wrapper": "ba9876543210"}),
    case("idle-backend:warn", **BOTH, listed="Vulkan0"),
    case("", **BOTH, listed="ROCm0 Vulkan0"),
    case("amdvlk-in-use:warn", driver="amdvlk", seen="Radeon 8060S Graphics"),
    case("", driver="amdvlk", seen="Radeon 8060S Graphics (RADV GFX1151)"),
    case("unified-memory:warn", env={"GGML_CUDA_ENABLE_UNIFIED_MEMORY": "0"}, **HIP),
    case("", kfd="closed", env={OVERRIDE: "11.0.0"}),
    case("kfd-access:fail gfx-override:fail", kfd="closed", env={OVERRIDE: "11.0.0"}, **HIP),
    case("render-access:fail", render="closed"),
    case("old-rocm:warn", back_ends="cpu,hip", parts={"rocm": "unknown", "hip": "6.4"}),
    case("old-rocm:?", back_ends="hip", parts={"hip": "6.4", "rocm.origin": "distribution"}),
    case("crashing-nightly:warn", back_ends="cpu,hip", parts={"rocm": "7.14.0a20260610"}),
]
KNOWN_IDS = tuple(f"{fault.id}:" for fault in KNOWN_FAULTS)


def said(evaluated, known=False):
    """The rules that fired, or only those of known faults. One that was not judged has a "?"."""
    found = {f"{each.id}:{verdict_name(each.severity)}" for each in evaluated.findings}
    found |= {f"{rule}:?" for rule in evaluated.unknown}
    return {word for word in found if word.startswith(KNOWN_IDS) == known}


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    return host_with(tmp_path_factory.mktemp("healthy"))


@pytest.mark.parametrize(("expected", "fault"), HOSTS)
def test_a_host(tmp_path, expected, fault):
    host = host_with(tmp_path, **fault)
    assert said(evaluation.on_host(host)) == set(expected.split())
    assert "hunter2" not in repr(host)


@pytest.mark.parametrize(("expected", "fault"), RUNTIMES)
def test_a_runtime(healthy, expected, fault):
    assert said(evaluation.on_runtime(healthy, stack_with(**fault))) == set(expected.split())


@pytest.mark.parametrize(("expected", "fault"), LLAMAS)
def test_a_build_of_llama_cpp(healthy, expected, fault):
    evaluated = evaluation.on_runtime(healthy, llama_with(**fault), "llama.cpp")
    assert said(evaluated) == set(expected.split())


@pytest.mark.parametrize(("expected", "fault"), KNOWN)
def test_a_known_fault_is_told_by_the_stacks_versions(healthy, expected, fault):
    evaluated = evaluation.on_runtime(healthy, stack_with(**fault))
    assert said(evaluated, known=True) == set(expected.split())


def test_only_a_runtime_that_is_meant_for_checks_needs_torch(healthy):
    stack = Stack({}, {}, Access("", {"renderD128": ""}, ()))
    assert said(evaluation.on_runtime(healthy, stack)) == {"no-torch:warn"}
    assert not said(evaluation.on_runtime(healthy, dataclasses.replace(stack, needs_torch=False)))


def test_another_chip_may_need_its_override(tmp_path):
    env = {OVERRIDE: "11.0.0", "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL": "1"}
    host = host_with(tmp_path, node=GFX1103)
    assert not said(evaluation.on_runtime(host, stack_with(torch="2.9.1+rocm6.4", env=env)))
    assert said(evaluation.on_runtime(host, stack_with(built="gfx1103", env=env))) == {
        "gfx-override:warn"
    }


def test_every_rule_has_a_scenario():
    words = [
        word for param in HOSTS + RUNTIMES + LLAMAS + KNOWN for word in param.values[0].split()
    ]
    fired = {word.partition(":")[0] for word in words if not word.endswith("?")} | {"no-torch"}
    assert sorted(fired) == sorted(r.id for r in evaluation.HOST_RULES + evaluation.RUNTIME_RULES)


def test_the_probes_cases_follow_the_patterns_the_device_and_earlier_attempts(tmp_path, healthy):
    def cases(host, device="gpu", patterns=(), finished=()):
        step = Step("probe", False, device, "", {}, {})
        flag = {"TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL": "1"}
        stack = stack_with("2.14.1+rocm10.1", env=flag, parts={"aotriton": "0.11.2"})
        found = as_cases.cases(host, stack, step, patterns, finished)
        return found, {c.id.removeprefix("probe/doctor/"): verdict_name(c.verdict) for c in found}

    sick = host_with(tmp_path, mes="0x83", files=CWSR_OFF)
    first, verdicts = cases(sick)
    assert verdicts == {"mes-firmware": "fail", "wave-save-off": "warn"}
    assert cases(sick, finished=first[:1])[1] == {"wave-save-off": "warn"}
    assert cases(healthy, finished=first)[1] == {}
    assert cases(sick, "cpu", ["doctor/mes-*"])[1] == {"mes-firmware": "warn"}
    assert cases(healthy)[1] == {"no-findings": "pass"}
    assert cases(healthy, patterns=["doctor/mes-firmware"])[1] == {"mes-firmware": "pass"}


def test_only_eperm_on_a_kfd_node_means_a_device_cgroup(tmp_path, monkeypatch):
    SimulatedHost(tmp_path)
    assert access.denied_kfd_nodes(str(tmp_path)) == []

    def refuse(path):
        raise OSError(errno.EPERM if path == tmp_path / NODE else errno.ENODEV, "refused")

    monkeypatch.setattr(Path, "read_bytes", refuse)
    assert access.denied_kfd_nodes(str(tmp_path)) == [str(tmp_path / NODE)]


@pytest.mark.parametrize("hint", HINTS, ids=lambda hint: hint.strings[0])
def test_a_hint_is_found_wherever_its_string_is(hint):
    for string in hint.strings:
        text = f"error: {string}."
        assert hint_for(CaseResult(message=text)) == hint
        assert hint_for(CaseResult(details={"traceback": text})) == hint
        assert hint_for(CaseResult(details={"stderr": text})) == hint


def test_a_silent_segfault_has_a_hint_only_at_the_gpus_first_use():
    def hint(case_id, device):
        details = {"signal": "SIGSEGV"}
        return hint_for(
            CaseResult(id=case_id, device=device, verdict=VERDICT_FAIL, details=details)
        )

    assert hint("probe/kernel", "gpu:0") == hint("matmul/open-device", "gpu") == FIRST_TENSOR
    assert hint("probe/kernel", "cpu") is hint("matmul/fp32/16", "gpu:0") is None
