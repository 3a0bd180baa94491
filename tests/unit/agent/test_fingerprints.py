import asyncio
import sys

import pytest

from apufleet_agent.config import RuntimeConfig
from apufleet_agent.fingerprints import fingerprint, host_components
from apufleet_agent.jobs.runtimes import Runtime
from apufleet_agent.simulation import SimulatedHost


@pytest.mark.parametrize(
    ("path", "text", "component"),
    [
        ("proc/sys/kernel/osrelease", "7.0.1", "kernel"),
        ("sys/class/drm/card1/device/fw_version/mes_fw_version", "0x00000083", "firmware.mes"),
        ("sys/class/drm/card1/device/mem_info_vram_total", "1", "memory.vram"),
        ("sys/module/amdgpu/parameters/cwsr_enable", "0", "param.amdgpu.cwsr_enable"),
        ("proc/cmdline", "ro amdgpu.gttsize=126976 password=x", "param.amdgpu.gttsize"),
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
