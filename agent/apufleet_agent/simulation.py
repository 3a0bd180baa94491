"""Builds the sysfs and procfs files of a made-up Strix Halo host, for `--root` to read.

The demo and the tests use it. Its layout follows the kernel's; its values are merely plausible.
"""

import shutil
import uuid
from pathlib import Path

import click

from apufleet.options import Parsed
from apufleet.quantities import parse_size

# A file at the top of the tree, by which an agent knows to say that it is simulated.
MARKER = "SIMULATED"
GIB = 1 << 30
_INSTALLED = 128 * GIB
# What firmware and the kernel keep for themselves.
_RESERVED = 2 * GIB + (512 << 20)
_FIRMWARE = {"mes": 0x80, "mes_kiq": 0x6F, "mec": 0x20, "sdma": 0x11, "smc": 0x0A640600}


class SimulatedHost:
    def __init__(self, root: Path, carve_out: int = GIB // 2) -> None:
        self.root = root
        self.carve_out = carve_out
        self.ram = _INSTALLED - _RESERVED - carve_out
        # Half of RAM is the kernel's default, which owners of a small carve-out raise.
        self.gtt = self.ram // 2 if carve_out > 16 * GIB else self.ram - 8 * GIB
        self.write(MARKER, "This tree describes no real machine.")
        for path, text in {
            "proc/sys/kernel/osrelease": "6.18.9-simulated",
            "proc/cmdline": f"root=/dev/nvme0n1p2 ro ttm.pages_limit={self.gtt // 4096}",
            "sys/module/ttm/parameters/pages_limit": self.gtt // 4096,
            "sys/module/amdgpu/parameters/cwsr_enable": 1,
            "sys/class/dmi/id/board_vendor": "Simulated",
            "sys/class/dmi/id/board_name": "Simulated Strix Halo",
            "sys/class/dmi/id/bios_version": "1.00",
            "sys/firmware/acpi/platform_profile": "balanced",
            "sys/class/kfd/kfd/topology/nodes/0/properties": _table(
                cpu_cores_count=32, simd_count=0, gfx_target_version=0
            ),
        }.items():
            self.write(path, text)
        self.reboot()
        self.set_cpu_ticks(busy=1_000, idle=1_000_000)
        self.set_available(self.ram - 4 * GIB)
        self.gpu = self.add_gpu(card=1, bus=0xC5)

    def write(self, path: str | Path, content: object) -> None:
        """Replace a file in one step, so that no reader sees half of it."""
        target = self.root / path
        target.parent.mkdir(parents=True, exist_ok=True)
        fresh = self.root / f".{uuid.uuid4().hex}"
        fresh.write_bytes(content if isinstance(content, bytes) else f"{content}\n".encode())
        fresh.replace(target)

    def reboot(self) -> None:
        self.write("proc/sys/kernel/random/boot_id", uuid.uuid4())

    def set_cpu_ticks(self, busy: int, idle: int) -> None:
        lines = [f"cpu  {busy} 0 0 {idle} 0 0 0 0 0 0"]
        lines += [f"cpu{n} {busy // 32} 0 0 {idle // 32} 0 0 0 0 0 0" for n in range(32)]
        self.write("proc/stat", "\n".join(lines))

    def set_available(self, available: int, mapped: int = GIB // 4) -> None:
        sizes = {"MemTotal": self.ram, "MemAvailable": available, "Mapped": mapped}
        lines = (f"{name + ':':<16}{size // 1024:>8} kB" for name, size in sizes.items())
        self.write("proc/meminfo", "\n".join(lines))

    def add_gpu(self, card: int, bus: int) -> "SimulatedGpu":
        return SimulatedGpu(self, card, bus)


class SimulatedGpu:
    def __init__(self, host: SimulatedHost, card: int, bus: int) -> None:
        self.pci = f"0000:{bus:02x}:00.0"
        self.directory = host.root / f"sys/class/drm/card{card}/device"
        self._host = host
        self._node = host.root / f"sys/class/kfd/kfd/topology/nodes/{card + 1}"
        for name, text in {
            "uevent": f"DRIVER=amdgpu\nPCI_ID=1002:1586\nPCI_SLOT_NAME={self.pci}",
            "vendor": "0x1002",
            "device": "0x1586",
            "revision": "0xc1",
            "vbios_version": "113-STRXLGEN-001",
            "power_dpm_force_performance_level": "auto",
            "mem_info_vram_total": host.carve_out,
            "mem_info_gtt_total": host.gtt,
            "hwmon/hwmon4/name": "amdgpu",
            "hwmon/hwmon4/temp1_label": "edge",
            "hwmon/hwmon4/power1_label": "PPT",
            "hwmon/hwmon4/freq1_label": "sclk",
            **{f"fw_version/{name}_fw_version": f"{v:#010x}" for name, v in _FIRMWARE.items()},
        }.items():
            self.write(name, text)
        host.write(f"sys/class/drm/card{card}-DP-1/status", "disconnected")
        properties = _table(
            simd_count=80,
            simd_per_cu=2,
            wave_front_size=32,
            gfx_target_version=110501,
            vendor_id=0x1002,
            device_id=0x1586,
            location_id=bus << 8,
            domain=0,
            drm_render_minor=127 + card,
            cwsr_size=19185664,
            max_engine_clk_fcompute=2900,
        )
        host.write(self._node / "properties", properties)
        self.set_memory(vram=150 << 20, gtt=20 << 20)
        self.set_load(busy=0, celsius=41, watts=9, megahertz=600)

    def write(self, name: str, content: object) -> None:
        self._host.write(self.directory / name, content)

    def set_memory(self, vram: int, gtt: int) -> None:
        self.write("mem_info_vram_used", vram)
        self.write("mem_info_gtt_used", gtt)

    def set_load(self, busy: int, celsius: int, watts: int, megahertz: int) -> None:
        self.write("gpu_busy_percent", busy)
        self.write("hwmon/hwmon4/temp1_input", celsius * 1000)
        self.write("hwmon/hwmon4/power1_average", watts * 10**6)
        self.write("hwmon/hwmon4/power1_input", watts * 10**6)
        self.write("hwmon/hwmon4/freq1_input", megahertz * 10**6)

    def remove(self) -> None:
        shutil.rmtree(self.directory.parent)
        shutil.rmtree(self._node)


def _table(**values: int) -> str:
    return "\n".join(f"{key} {value}" for key, value in values.items())


@click.command()
@click.argument("directory", type=click.Path(file_okay=False, path_type=Path))
@click.option("--carve-out", type=Parsed("SIZE", parse_size), default="512MiB", show_default=True)
@click.option("--busy", is_flag=True, help="Show a GPU at work rather than at rest.")
def main(directory: Path, carve_out: int, busy: bool) -> None:
    """Build a made-up Strix Halo host in DIRECTORY."""
    if directory.exists() and any(directory.iterdir()) and not (directory / MARKER).exists():
        raise click.UsageError(f"{directory} is not empty")
    if carve_out > 96 * GIB:
        raise click.UsageError("the largest carve-out is 96GiB")
    host = SimulatedHost(directory.absolute(), carve_out)
    if busy:
        host.gpu.set_load(busy=97, celsius=78, watts=118, megahertz=2850)


if __name__ == "__main__":
    main()
