"""Builds the sysfs and procfs files of a made-up Strix Halo host, for `--root` to read.

The demo and the tests use it. Its layout follows the kernel's; its values are merely plausible.
"""

import shutil
import struct
import uuid
from pathlib import Path

import click

from apufleet.options import Parsed
from apufleet.quantities import parse_size
from apufleet_agent.telemetry.files import MARKER, read_int

GIB = 1 << 30
_INSTALLED = 128 * GIB
# What firmware and the kernel keep for themselves.
_RESERVED = 2 * GIB + (512 << 20)
_FIRMWARE = {
    "asd": 0x210000FC,
    "dmcub": 0x09003100,
    "imu": 0x0B352300,
    "me": 0x1F,
    "mec": 0x20,
    "mes": 0x80,
    "mes_kiq": 0x6F,
    "pfp": 0x2E,
    "rlc": 0x11530506,
    "sdma": 0x11,
    "smc": 0x0A640600,
    "vcn": 0x09118010,
}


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
            "sys/class/hwmon/hwmon2/name": "k10temp",
            "sys/class/hwmon/hwmon2/temp1_input": 43125,
            "dev/kfd": "",
            "dev/kmsg": "6,0,0,-;Linux version 6.18.9-simulated",
            "proc/uptime": "3600.00 110000.00",
            "sys/class/kfd/kfd/topology/nodes/0/properties": _table(
                cpu_cores_count=32, simd_count=0, gfx_target_version=0
            ),
        }.items():
            self.write(path, text)
        self._records = 0
        if not (root / "proc/sys/kernel/random/boot_id").exists():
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

    def set_available(self, available: int, mapped: int = GIB // 4, **more: int) -> None:
        sizes = {"MemTotal": self.ram, "MemAvailable": available, "Mapped": mapped, **more}
        lines = (f"{name + ':':<16}{size // 1024:>8} kB" for name, size in sizes.items())
        self.write("proc/meminfo", "\n".join(lines))

    def add_gpu(self, card: int, bus: int) -> "SimulatedGpu":
        return SimulatedGpu(self, card, bus)

    def log(self, seconds: float, *lines: str) -> None:
        """Append to the kernel log, as the driver of the first GPU."""
        with (self.root / "dev/kmsg").open("a") as kmsg:
            for line in lines:
                self._records += 1
                head = f"3,{self._records},{round(seconds * 1e6)},-"
                kmsg.write(f"{head};amdgpu {self.gpu.pci}: amdgpu: {line}\n")

    def add_process(
        self,
        pid: int,
        name: str | bytes,
        gtt: int = 0,
        vram: int = 0,
        kfd: bool = False,
        client_id: int | None = None,
        **engine_seconds: float,
    ) -> None:
        """Add a client of the first GPU. Calling this again for the same pid updates it."""
        self.write(f"proc/{pid}/comm", name + b"\n" if isinstance(name, bytes) else name)
        lines = [
            "pos:\t0\nflags:\t02100002\ndrm-driver:\tamdgpu",
            f"drm-client-id:\t{client_id or pid}\ndrm-pdev:\t{self.gpu.pci}",
            *(
                f"drm-{kind}-{domain}:\t{size // 1024} KiB"
                for kind in ("total", "resident", "memory")
                for domain, size in (("gtt", gtt), ("vram", vram))
            ),
            *(f"drm-engine-{name}:\t{round(s * 1e9)} ns" for name, s in engine_seconds.items()),
        ]
        self.open_file(pid, 5, "/dev/dri/renderD128", "\n".join(lines))
        if kfd:
            self.open_file(pid, 4, "/dev/kfd")
            self.write(f"sys/class/kfd/kfd/proc/{pid}/vram_{self.gpu.gpu_id}", gtt + vram)

    def set_process_use(self, pid: int, cpu_ticks: int = 0, io_bytes: int = 0) -> None:
        self.write(f"proc/{pid}/stat", f"{pid} (a b) S 1 {'0 ' * 9}{cpu_ticks} 0 0 0 20 0")
        self.write(f"proc/{pid}/io", f"rchar: {io_bytes}\nwchar: 0")

    def open_file(self, pid: int, descriptor: int, target: str, fdinfo: str = "pos:\t0") -> None:
        self.write(f"proc/{pid}/fdinfo/{descriptor}", fdinfo)
        link = self.root / f"proc/{pid}/fd/{descriptor}"
        link.parent.mkdir(exist_ok=True)
        if not link.is_symlink():
            link.symlink_to(target)

    def remove_process(self, pid: int) -> None:
        shutil.rmtree(self.root / f"proc/{pid}")
        shutil.rmtree(self.root / f"sys/class/kfd/kfd/proc/{pid}", ignore_errors=True)


class SimulatedGpu:
    def __init__(self, host: SimulatedHost, card: int, bus: int) -> None:
        self.pci = f"0000:{bus:02x}:00.0"
        self.directory = host.root / f"sys/class/drm/card{card}/device"
        self.gpu_id = 40_000 + bus
        self._host = host
        self._node = host.root / f"sys/class/kfd/kfd/topology/nodes/{card + 1}"
        for name, text in {
            "uevent": f"DRIVER=amdgpu\nPCI_ID=1002:1586\nPCI_SLOT_NAME={self.pci}",
            "vendor": "0x1002",
            "device": "0x1586",
            "revision": "0xc1",
            "vbios_version": "113-STRXLGEN-001",
            "power_dpm_force_performance_level": "auto",
            "pp_dpm_sclk": "0: 600Mhz *\n1: 1100Mhz \n2: 2900Mhz ",
            "pp_dpm_mclk": "0: 400Mhz \n1: 800Mhz \n2: 1000Mhz *",
            "vcn_busy_percent": 0,
            "mem_info_vram_total": host.carve_out,
            "mem_info_gtt_total": host.gtt,
            "mem_info_vis_vram_total": host.carve_out,
            "hwmon/hwmon4/in0_label": "vddgfx",
            "hwmon/hwmon4/in0_input": 0,
            "hwmon/hwmon4/in1_label": "vddnb",
            "hwmon/hwmon4/in1_input": 0,
            "hwmon/hwmon4/name": "amdgpu",
            "hwmon/hwmon4/temp1_label": "edge",
            "hwmon/hwmon4/power1_label": "PPT",
            "hwmon/hwmon4/freq1_label": "sclk",
            **{f"fw_version/{name}_fw_version": f"{v:#010x}" for name, v in _FIRMWARE.items()},
        }.items():
            self.write(name, text)
        self._link = host.root / f"sys/class/hwmon/hwmon{card + 3}"
        if not self._link.is_symlink():
            self._link.symlink_to(f"../drm/card{card}/device/hwmon/hwmon4")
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
        host.write(self._node / "gpu_id", self.gpu_id)
        bank = _table(heap_type=1, size_in_bytes=max(host.gtt, host.carve_out), width=256)
        host.write(self._node / "mem_banks/0/properties", f"{bank}\nmem_clk_max 1000")
        host.write(f"dev/dri/renderD{127 + card}", "")
        self.set_memory(vram=150 << 20, gtt=20 << 20)
        self.set_load(busy=0, celsius=41, watts=9, megahertz=600)

    def write(self, name: str, content: object) -> None:
        self._host.write(self.directory / name, content)

    def set_memory(self, vram: int, gtt: int) -> None:
        self.write("mem_info_vram_used", vram)
        self.write("mem_info_gtt_used", gtt)

    def set_load(self, busy: int, celsius: int, watts: int, megahertz: int, **more: int) -> None:
        """Set the sensors. `more` goes to gpu_metrics_v3_0, whose defaults here follow `busy`."""
        rest = {"gfx_milliwatts": busy * 800, "dram_reads": 600 + busy * 450, **more}
        self.write("gpu_metrics", gpu_metrics_v3_0(busy, celsius, watts, megahertz, **rest))
        self.write("gpu_busy_percent", busy)
        self.write("hwmon/hwmon4/temp1_input", celsius * 1000)
        self.write("hwmon/hwmon4/power1_average", watts * 10**6)
        self.write("hwmon/hwmon4/power1_input", watts * 10**6)
        self.write("hwmon/hwmon4/freq1_input", megahertz * 10**6)

    def remove(self) -> None:
        shutil.rmtree(self.directory.parent)
        shutil.rmtree(self._node)
        self._link.unlink()


def gpu_metrics_v3_0(
    busy: int,
    celsius: int,
    watts: int,
    megahertz: int,
    gfx_milliwatts: int,
    dram_reads: int,
    npu_busy: int = 0,
    thermal_ticks: int = 0,
) -> bytes:
    """Pack the kernel's struct, with Strix Halo's zeros, junk and unfilled fields."""
    return b"".join(
        struct.pack(f"<{layout}", *values)
        for layout, *values in (
            ("HBB", 264, 3, 0),
            ("19H", celsius * 100, celsius * 100 - 125, *[0] * 17),
            ("10H", busy, 0, *[npu_busy] * 8),
            ("16H", *[core % 3 for core in range(16)]),
            ("5H", dram_reads, 280, 0, 0, 0xFFFF),
            ("QIHH", 3600 * 10**9, watts * 1000, npu_busy * 20, 0xFFFF),
            ("4I", watts * 1000, gfx_milliwatts, 0, 1400),
            ("19H", *[12 + core for core in range(16)], 63536, 0xFFFF, 0xFFFF),
            ("8H", megahertz, 600, 800, 0, 1600, 800, 1000, 0),
            ("19H", *[2000] * 16, 5100, 2900, 0xFFFF),
            ("9I", 0, 8, 4200, 1300, 95, thermal_ticks, 0, 1_000_000, 0xFFFFFFFF),
        )
    )


def _table(**values: int) -> str:
    return "\n".join(f"{key} {value}" for key, value in values.items())


@click.command()
@click.argument("directory", type=click.Path(file_okay=False, path_type=Path))
@click.option("--carve-out", type=Parsed("SIZE", parse_size), default="512MiB", show_default=True)
@click.option("--busy", is_flag=True, help="Show a GPU at work rather than at rest.")
@click.option("--arrive", is_flag=True, help="In a tree that exists, make a ROCm client appear.")
@click.option("--leave", is_flag=True, help="Make that client go again.")
def main(directory: Path, carve_out: int, busy: bool, arrive: bool, leave: bool) -> None:
    """Build a made-up Strix Halo host in DIRECTORY."""
    if directory.exists() and any(directory.iterdir()) and not (directory / MARKER).exists():
        raise click.UsageError(f"{directory} is not empty")
    if carve_out > 96 * GIB:
        raise click.UsageError("the largest carve-out is 96GiB")
    if arrive or leave:
        carve_out = (
            read_int(directory / "sys/class/drm/card1/device/mem_info_vram_total") or carve_out
        )
    host = SimulatedHost(directory.absolute(), carve_out)
    if leave and (host.root / "proc/4242").exists():
        host.remove_process(4242)
    if busy or arrive:
        gtt, vram = (24 * GIB, 0) if host.gtt > carve_out else (0, 24 * GIB)
        host.add_process(4242, "llama-server", gtt, vram, kfd=True)
        host.gpu.set_memory(vram + (150 << 20), gtt + (20 << 20))
        host.set_available(host.ram - 4 * GIB - gtt)
        host.gpu.set_load(busy=97, celsius=78, watts=118, megahertz=2850)


if __name__ == "__main__":
    main()
