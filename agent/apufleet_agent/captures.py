"""The files that the agent reads, as an archive that `--root` replays and that names nobody."""

import contextlib
import getpass
import io
import pwd
import re
import socket
import tarfile
import time
from collections.abc import Collection, Mapping
from pathlib import Path, PurePosixPath

from apufleet import __version__
from apufleet_agent.fingerprints import BOOT_PARAMETER, host_components
from apufleet_agent.simulation import MARKER
from apufleet_agent.telemetry import files
from apufleet_agent.telemetry.cpu import read_stat
from apufleet_agent.telemetry.gpus import display_devices
from apufleet_agent.telemetry.kernel_log import gpu_records
from apufleet_agent.telemetry.sampler import Sampler
from apufleet_agent.telemetry.sources import Source, read_together

TOP = "apufleet-capture"
_REDACTED = b"redacted"
# Identifiers of one chip, in the KFD topology.
_SERIALS = re.compile(rb"(?m)^(unique_id|hive_id) [0-9]+$")
# Of a descriptor's fields, these are the GPU's. A client's name is whatever it chose to say.
_FDINFO_LINE = re.compile(rb"(?m)^(?:drm-(?!client-name)|amd-|pasid:).*\n")
_HOME = re.compile(rb"/home/[^/\s]+")
# Below this, accounts are the system's, and often named for their service, such as ollama.
_FIRST_PERSON = 1000
_NOBODY = 65534


def gather(root: Path) -> tuple[dict[str, bytes], list[str]]:
    """File contents by path below the root, and what could not be read."""
    sampler = Sampler(root)
    extras = Source(lambda: (_pci_gpus(root), read_stat(root), host_components(root)))
    kmsg = Source(lambda: gpu_records(root))
    with files.recording() as seen:
        sample = sampler.sample()
        read_together([extras, kmsg])
        for path in ("proc/uptime", MARKER):
            files.read_bytes(root / path)
    found = {str(Path(path).relative_to(root)): content for path, content in dict(seen).items()}
    clients = sample.clients.processes if sample.clients else ()
    for process in clients:
        if process.uses_kfd:
            # The directory alone says that the process has opened KFD.
            found[f"sys/class/kfd/kfd/proc/{process.pid}/pasid"] = b"0\n"
    if sample.kernel_events:
        found["dev/kmsg"] = kmsg.value or b""
    return anonymous(found, _private_names(root)), list(sampler.blind_spots(sample).values())


def anonymous(found: Mapping[str, bytes], names: Collection[str]) -> dict[str, bytes]:
    """Without host and user names, serial numbers, disk ids or other programs' descriptors."""
    words = [re.escape(name.encode()) for name in sorted(names, key=len, reverse=True) if name]
    private = re.compile(rb"(?i)(?<![a-z0-9])(?:%b)(?![a-z0-9])" % (b"|".join(words) or b"(?!)"))
    kept = {}
    for path, original in found.items():
        place, content = PurePosixPath(path), original
        if place.name == "boot_id" or (place.parent.name == "fdinfo" and b"amdgpu" not in content):
            continue
        if place.parent.name == "fdinfo":
            content = b"".join(_FDINFO_LINE.findall(content))
        elif place.name == "cmdline":
            pairs = BOOT_PARAMETER.findall(content.decode(errors="replace"))
            content = " ".join(map("=".join, pairs)).encode() + b"\n"
        elif place.name == "properties":
            content = _SERIALS.sub(rb"\1 0", content)
        elif place.name in ("comm", "osrelease"):
            content = private.sub(_REDACTED, content)
        elif place.name == "kmsg":
            content = _without_names(_HOME.sub(b"/home/" + _REDACTED, content), private)
        kept[path] = content
    return kept


def _without_names(kmsg: bytes, private: re.Pattern[bytes]) -> bytes:
    """Only in the names of processes, or a host called "gpu" would spoil the driver's own words."""
    named = re.compile(rb"(?i)\b(process|thread|comm:?) (.{1,64}?)(?= pid |$)", re.MULTILINE)
    return named.sub(lambda match: match[1] + b" " + private.sub(_REDACTED, match[2]), kmsg)


def archive(contents: Mapping[str, bytes], missing: Collection[str]) -> bytes:
    """A .tar.gz whose members have no owner."""
    note = [f"Captured by apufleet {__version__}. Give this directory to --root.", *missing]
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as tar:
        for path, content in sorted({**contents, "README": "\n".join(note).encode()}.items()):
            member = tarfile.TarInfo(f"{TOP}/{path}")
            member.size, member.mtime = len(content), int(time.time())
            tar.addfile(member, io.BytesIO(content))
    return packed.getvalue()


def _pci_gpus(root: Path) -> list[bytes | None]:
    """Read what shows the doctor a GPU with no driver."""
    devices = root / "sys/bus/pci/devices"
    return [files.read_bytes(devices / name / "uevent") for name in display_devices(root)]


def _private_names(root: Path) -> set[str]:
    hosts = {socket.gethostname(), files.read_text(root / "proc/sys/kernel/hostname")}
    people = {user.pw_name for user in pwd.getpwall() if _FIRST_PERSON <= user.pw_uid != _NOBODY}
    with contextlib.suppress(KeyError, OSError):
        people.add(getpass.getuser())
    names = hosts | {host.partition(".")[0] for host in hosts} | people
    # A process's name is cut at 15 bytes.
    return (names | {name[:15] for name in names}) - {"root", "localhost"}
