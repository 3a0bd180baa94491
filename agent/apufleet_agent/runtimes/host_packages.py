"""What a bug report needs to say of a host's software, beyond its fingerprint."""

import contextlib
import re
import subprocess
from pathlib import Path

from apufleet import __version__
from apufleet_agent.runtimes import privileges
from apufleet_agent.telemetry.files import read_text

# By what it is: its package in one distribution or another, the most specific first.
_PACKAGES = {
    "linux-firmware": (
        *("linux-firmware-amdgpu", "linux-firmware-amd-graphics", "amd-gpu-firmware"),
        *("firmware-amd-graphics", "kernel-firmware-amdgpu", "linux-firmware"),
    ),
    "mesa": ("mesa-vulkan-drivers", "vulkan-radeon", "libvulkan_radeon", "mesa"),
}
_RPM = ("rpm", "--query", "--queryformat", "%{NAME} %{EVR}\n", "--dbpath")
# By a package manager's database: the command that lists names and versions, up to that folder.
_MANAGERS = {
    "var/lib/dpkg": ("dpkg-query", "--show", "--showformat=${Package} ${Version}\n", "--admindir"),
    "var/lib/pacman": ("pacman", "--query", "--dbpath"),
    "usr/lib/sysimage/rpm": _RPM,
    "var/lib/rpm": _RPM,
}
_SECONDS = 5


def read(root: Path) -> dict[str, str]:
    """Leave out what cannot be told."""
    release = read_text(root / "etc/os-release") or read_text(root / "usr/lib/os-release")
    named = re.search(r"(?m)^PRETTY_NAME=(.*)", release)
    found = {"apufleet": __version__, "distribution": named[1].strip("\"'") if named else ""}
    versions = _versions(root)
    for part, names in _PACKAGES.items():
        found[part] = next((f"{name} {versions[name]}" for name in names if name in versions), "")
    return {name: value for name, value in found.items() if value}


def _versions(root: Path) -> dict[str, str]:
    wanted = [name for names in _PACKAGES.values() for name in names]
    for folder, command in _MANAGERS.items():
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            if (root / folder).is_dir():
                asked = privileges.unprivileged([*command, str(root / folder), *wanted])
                said = subprocess.run(
                    asked, capture_output=True, errors="replace", timeout=_SECONDS
                )
                if listed := re.findall(r"(?m)^(\S+) (\S+)$", said.stdout):
                    return dict(listed)
    return {}
