import asyncio
import os
import sys

import pytest

from apufleet_agent.config.runtimes import RuntimeConfig
from apufleet_agent.jobs.host_info import hardware
from apufleet_agent.runtimes.fingerprints import fingerprint, host_components
from apufleet_agent.runtimes.runtime import Runtime
from apufleet_agent.simulation import GIB, SimulatedHost
from apufleet_agent.telemetry.sampler import Sampler


@pytest.mark.parametrize(
    ("path", "text", "component"),
    [
        ("proc/sys/kernel/osrelease", "7.0.1", "kernel"),
        ("sys/class/drm/card1/device/fw_version/mes_fw_version", "0x00000083", "firmware.mes"),
        ("sys/class/drm/card1/device/mem_info_vram_total", "1", "memory.vram"),
        ("sys/module/amdgpu/parameters/cwsr_enable", "0", "param.amdgpu.cwsr_enable"),
        ("proc/cmdline", "ro amdgpu.gttsize=126976 password=x", "param.amdgpu.gttsize"),
        ("sys/class/drm/card1/device/pp_dpm_mclk", "0: 937Mhz \n1: 400Mhz *", "memory.clock"),
        ("sys/class/dmi/id/bios_version", "1.07", "bios"),
        ("sys/firmware/acpi/platform_profile", "performance", "power_profile"),
    ],
)
def test_one_change_changes_one_component(tmp_path, path, text, component):
    host = SimulatedHost(tmp_path)
    before = host_components(tmp_path)
    host.write(path, text)
    after = host_components(tmp_path)
    assert {name for name, _ in before.items() ^ after.items()} == {component}
    assert fingerprint(before).digest != fingerprint(after).digest


def test_load_reboots_and_bus_numbers_change_nothing(tmp_path):
    host = SimulatedHost(tmp_path)
    before = host_components(tmp_path)
    host.reboot()
    host.gpu.remove()
    host.add_gpu(card=0, bus=0xC2).set_memory(vram=1, gtt=1 << 35)
    assert host_components(tmp_path) == before


def test_an_upgrade_is_noticed_without_importing_torch(tmp_path):
    (package := tmp_path / "site/torch").mkdir(parents=True)
    (package / "__init__.py").write_text("import os; os.abort()")
    config = RuntimeConfig(python=sys.executable, env={"PYTHONPATH": str(package.parent)})
    runtime = Runtime("a", config, tmp_path, tmp_path, "owner")

    async def versions():
        for version in ("2.9.0", "2.10.0"):
            (package / "version.py").write_text(f"__version__ = '{version}'")
            assert (await runtime.refresh()).fingerprint.components["torch"] == version

    asyncio.run(versions())


def test_a_moving_clock_and_a_failed_or_blocked_read_are_no_new_stack(tmp_path):
    host = SimulatedHost(tmp_path)
    before = host_components(tmp_path)
    assert (before["compute_units"], before["memory.clock"]) == ("40", "1000")
    for levels in ("S: 1900Mhz *\n1: 1000Mhz \n2: 400Mhz *", ""):
        host.gpu.write("pp_dpm_mclk", levels)
        assert host_components(tmp_path) == before
    (path := host.gpu.directory / "pp_dpm_mclk").unlink()
    os.mkfifo(path)
    host.write("sys/class/kfd/kfd/topology/nodes/2/properties", "")
    assert host_components(tmp_path) == before
    os.close(os.open(path, os.O_RDWR))


def test_a_worker_is_told_of_the_chips_and_the_pool(tmp_path):
    host = SimulatedHost(tmp_path, carve_out=64 * GIB)
    (other := host.add_gpu(card=2, bus=3)).write("mem_busy_percent", 0)
    (other.directory / "pp_dpm_mclk").unlink()
    chip = {
        "gfx_target": "gfx1151",
        "compute_units": 40,
        "max_clock_hertz": 2.9e9,
        "memory_bus_bits": 256,
    }
    assert hardware(Sampler(tmp_path)) == {
        "has_gpu": True,
        "chips": {host.gpu.pci: chip | {"memory_clock_hertz": 1e9}, other.pci: chip},
        "pool_bytes": host.ram + 64 * GIB,
    }
    assert hardware(Sampler(tmp_path / "nothing")) == {"chips": {}, "has_gpu": False}
