"""Reads the host's side of the facts, with no torch and without opening the GPU."""

import contextlib
import os
import re
import threading
from collections.abc import Sequence
from pathlib import Path

from apufleet_agent.doctor.facts import Host
from apufleet_agent.doctor.rocm_copies import find_copies
from apufleet_agent.telemetry.chips import read_clock_cap
from apufleet_agent.telemetry.files import exists, list_dir, read_bytes, read_text
from apufleet_agent.telemetry.gpus import Gpu, display_devices
from apufleet_agent.telemetry.sampler import Sample, Sampler

_PARAMETERS = ("amdgpu.cwsr_enable", "amdgpu.lockup_timeout")
# Only these are kept, since an environment holds secrets.
CLIENT_VARIABLES = re.compile(
    rb"(?:^|\0)(GGML_CUDA_ENABLE_UNIFIED_MEMORY|HSA_OVERRIDE_GFX_VERSION)=([^\0]{0,80})"
)
_ENVIRONMENT_BYTES = 1 << 17
_ENVIRONMENT_SECONDS = 1
_AMDVLK = ("etc/vulkan/icd.d/amd_icd64.json", "usr/share/vulkan/icd.d/amd_icd64.json")


def read_host(sampler: Sampler, *, programs: bool = True, rocm_paths: Sequence[str] = ()) -> Host:
    """Read the host's facts. No worker may be running, since it would count as a client.

    Without `programs`, the clients' variables and the copies of ROCm are left out.
    """
    root, sample = sampler.root, sampler.sample()
    clients = sample.clients.processes if sample.clients else ()
    pids = [process.pid for process in clients]
    return Host(
        sample=sample,
        kernel=read_text(root / "proc/sys/kernel/osrelease"),
        parameters={
            name: read_text(root / "sys/module" / name.replace(".", "/parameters/"))
            for name in _PARAMETERS
        },
        boot_parameters=dict(re.findall(r"(\w+\.\w+)=(\S+)", read_text(root / "proc/cmdline"))),
        drivers=_drivers(root),
        render_nodes={gpu.pci: node for gpu in sample.gpus if (node := _render_node(gpu))},
        has_device_nodes=root == Path("/") or _has_device_nodes(root),
        client_variables=_client_variables(root, pids) if programs else {},
        amdvlk=next((f"/{path}" for path in _AMDVLK if exists(root / path)), ""),
        dkms=_dkms(root, sample),
        clock_caps={
            gpu.pci: cap
            for gpu in sample.gpus
            if sample.performance_levels.get(gpu.pci) == "manual" and (cap := read_clock_cap(gpu))
        },
        rocm=find_copies(root, clients, rocm_paths) if programs and sample.gpus else (),
    )


def _dkms(root: Path, sample: Sample) -> str:
    """Only AMD's own build gives the module a version, and brings amdkcl and amdttm."""
    module = root / "sys/module/amdgpu"
    # The kernel marks a module from outside its tree with O.
    if (taint := read_bytes(module / "taint")) is not None and b"O" not in taint:
        return ""
    own_ttm = sample.ttm and sample.ttm.module == "amdttm"
    beside = own_ttm or exists(root / "sys/module/amdkcl/refcnt")
    return read_text(module / "version", 64) or ("unknown" if beside else "")


def _has_device_nodes(root: Path) -> bool:
    try:
        return bool({"kfd", "dri"} & set(os.listdir(root / "dev")))
    except OSError as error:
        return isinstance(error, PermissionError)


def _drivers(root: Path) -> dict[str, str]:
    found = {}
    for name in display_devices(root):
        device = root / "sys/bus/pci/devices" / name
        driver = re.search(r"(?m)^DRIVER=(.*)$", read_text(device / "uevent"))
        found[name] = driver[1] if driver else ""
        with contextlib.suppress(OSError):
            found[name] = os.path.basename(os.readlink(device / "driver"))
    return found


def _render_node(gpu: Gpu) -> str:
    if minor := gpu.kfd.get("drm_render_minor"):
        return f"renderD{minor}"
    return next((n for n in list_dir(gpu.directory / "drm") if n.startswith("renderD")), "")


def _client_variables(root: Path, pids: list[int]) -> dict[int, dict[str, str] | None]:
    """Read the clients' variables, in a thread that can be left behind.

    The read takes a lock that a hung process may hold.
    """
    found: dict[int, dict[str, str] | None] = dict.fromkeys(pids)

    def read() -> None:
        for pid in pids:
            if (data := read_bytes(root / f"proc/{pid}/environ", _ENVIRONMENT_BYTES)) is not None:
                found[pid] = {
                    name.decode(): value.decode(errors="replace")
                    for name, value in CLIENT_VARIABLES.findall(data)
                }

    reader = threading.Thread(target=read, name="read environments", daemon=True)
    reader.start()
    reader.join(_ENVIRONMENT_SECONDS)
    return dict(found)
