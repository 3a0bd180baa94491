import os
import threading

import pytest

from apufleet_agent.simulation import GIB, SimulatedHost
from apufleet_agent.telemetry import sources
from apufleet_agent.telemetry.memory import job_budget
from apufleet_agent.telemetry.sampler import Sampler
from tests.support.scrapes import scrape
from tests.support.waiting import wait_for

MIB = 1 << 20


@pytest.fixture
def host(tmp_path):
    return SimulatedHost(tmp_path)


def gibibytes(found, *names):
    return [found.value(f"apu_{name}_bytes") / GIB for name in names]


MEMORY = ("memory_pool", "memory_pool_used", "gpu_memory_ceiling", "gpu_memory_headroom")


def test_a_small_carve_out_with_a_model_in_gtt(host):
    host.gpu.set_memory(vram=256 * MIB, gtt=60 * GIB)
    host.set_available(50 * GIB)
    # 125 GiB of RAM, a GTT limit of 117 and a carve-out of 0.5.
    assert gibibytes(scrape(host.root), *MEMORY) == [125.5, 75.25, 117.5, 50.25]
    host.set_available(50 * GIB, GPUReclaim=4 * GIB)
    assert gibibytes(scrape(host.root), "gpu_memory_headroom", "ttm_reclaimable") == [54.25, 4]
    host.set_available(50 * GIB, GPUReclaim=500 * GIB)
    assert gibibytes(scrape(host.root), "gpu_memory_headroom", "ttm_reclaimable") == [57.25, 75]


def test_a_large_carve_out_with_gtt_set_above_the_ram(tmp_path):
    host = SimulatedHost(tmp_path, carve_out=96 * GIB)
    host.gpu.write("mem_info_gtt_total", 105 * GIB)
    host.gpu.set_memory(vram=30 * GIB, gtt=GIB)
    host.set_available(20 * GIB)
    # 29.5 GiB of RAM.
    assert gibibytes(scrape(tmp_path), *MEMORY) == [125.5, 39.5, 125.5, 86]


@pytest.mark.parametrize(
    ("carve_out", "free", "shared"), [(0.5, 111.15 - 10, True), (96, 91.2, False)]
)
def test_a_jobs_budget_is_in_the_one_term_that_rocm_uses(tmp_path, carve_out, free, shared):
    host = SimulatedHost(tmp_path, carve_out=int(carve_out * GIB))
    host.gpu.set_memory(vram=0, gtt=10 * GIB)
    host.set_available(15 * GIB, mapped=5 * GIB)
    sample = Sampler(tmp_path).sample()
    budget = job_budget(sample.host_memory, list(sample.memory.values()))
    assert (budget.gpu / GIB, budget.gpu_uses_host_memory) == (pytest.approx(free), shared)
    assert budget.host == pytest.approx(10 * GIB - host.ram * 0.05)


def test_the_dkms_drivers_ttm_limit_is_the_one_in_use(host):
    host.write("sys/module/amdttm/parameters/pages_limit", 262144)
    assert scrape(host.root).by("apu_ttm_limit_bytes", "module") == {"amdttm": GIB}


def test_an_unknown_table_falls_back_to_hwmon_and_says_so(host):
    host.gpu.set_load(busy=40, celsius=55, watts=30, megahertz=1500)
    host.gpu.write("gpu_metrics", bytes([16, 0, 4, 1]) + bytes(12))
    sampler = Sampler(host.root)
    found = scrape(sampler)
    assert found.value("apu_gpu_metrics_info", version="v4_1", known="false") == 1
    assert (found.value("apu_gpu_busy_ratio"), found.value("apu_socket_power_watts")) == (0.4, 30)
    assert found.down == {"gpu_metrics"}
    assert "v4_1" in sampler.blind_spots(sampler.sample())["gpu_metrics"]


def test_old_firmware_leaves_gpu_activity_to_the_driver(host):
    host.gpu.write("fw_version/smc_fw_version", "0x005d4600")
    host.gpu.set_load(busy=80, celsius=50, watts=10, megahertz=600)
    host.gpu.write("gpu_busy_percent", 1)
    assert scrape(host.root).value("apu_gpu_busy_ratio") == 0.01


def test_reads_that_fail_during_a_reset_are_passing_and_never_zero(host):
    sampler = Sampler(host.root)
    healthy = scrape(sampler).text
    files = [host.gpu.directory / "gpu_metrics", *host.gpu.directory.glob("*_busy_percent")]
    files += host.gpu.directory.glob("hwmon/*/*_[ia]*")
    contents = {path: path.read_bytes() for path in files}
    for path in files:
        # As in a reset, open() succeeds and read() fails.
        path.unlink()
        path.mkdir()
    found = scrape(sampler)
    assert found.down == {"gpu_metrics", "hwmon"}
    assert not found.all("apu_gpu_busy_ratio") + found.all("apu_socket_power_watts")
    assert found.value("apu_memory_pool_bytes")
    for path, content in contents.items():
        path.rmdir()
        path.write_bytes(content)
    assert scrape(sampler).text == healthy


def test_gpus_come_go_and_are_renumbered(host):
    sampler = Sampler(host.root)
    host.write("sys/class/drm/card0/device/uevent", "DRIVER=simple-framebuffer")
    host.write("sys/class/drm/card7/device/uevent", "DRIVER=amdgpu\nMODALIAS=platform:amdgpu_xcp_0")
    assert scrape(sampler).by("apu_gpu_busy_ratio", "pci") == {"0000:c5:00.0": 0}
    second = host.add_gpu(card=2, bus=0x03)
    second.set_load(busy=70, celsius=60, watts=80, megahertz=2000)
    assert scrape(sampler).by("apu_gpu_busy_ratio", "pci") == {host.gpu.pci: 0, second.pci: 0.7}
    second.remove()
    host.gpu.remove()
    assert scrape(sampler).down == {"amdgpu"}
    host.add_gpu(card=3, bus=0xC5).set_load(busy=9, celsius=60, watts=80, megahertz=2000)
    found = scrape(sampler)
    assert (found.by("apu_gpu_busy_ratio", "pci"), found.down) == ({"0000:c5:00.0": 0.09}, set())


@pytest.mark.parametrize(
    ("path", "source"),
    [
        ("sys/class/drm/card1/device/gpu_metrics", "gpu_metrics"),
        ("sys/class/drm/card1/device/gpu_busy_percent", "hwmon"),
        ("sys/class/drm/card1/device/mem_info_gtt_used", "gpu_memory"),
        ("sys/class/drm/card1/device/uevent", "amdgpu"),
        ("sys/firmware/acpi/platform_profile", "platform"),
        ("proc/meminfo", "meminfo"),
        ("proc/7/fdinfo/5", "clients"),
    ],
)
def test_a_blocked_read_takes_only_its_own_source(host, path, source):
    host.add_process(7, "python", gtt=MIB)
    host.add_gpu(card=2, bus=0x03)
    sampler = Sampler(host.root)
    healthy = scrape(sampler).text
    file = host.root / path
    content = file.read_bytes()
    file.unlink()
    os.mkfifo(file)
    # With a writer that stays silent, open() returns and it is read() that blocks.
    writer = os.open(file, os.O_RDWR)
    for _ in range(20):
        found = scrape(sampler)
        assert found.down == {source}
        assert len(found.all("apu_socket_power_watts")) == 2
    wait_for(lambda: sum(t.name == "telemetry" for t in threading.enumerate()) == 1, "one thread")
    host.write(path, content)
    os.close(writer)
    wait_for(lambda: scrape(sampler).text == healthy, "the series to return")


def test_repeated_slow_failures_earn_a_rest(monkeypatch):
    monkeypatch.setattr(sources, "DEADLINE", -1)
    source = sources.Source(lambda: None)
    for _ in range(2):
        assert source.claim()
        source.run()
    assert not source.claim()
