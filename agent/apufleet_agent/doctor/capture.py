"""The files that the agent reads, as an archive that `--root` replays and that names nobody."""

import contextlib
import getpass
import io
import os
import pwd
import re
import socket
import tarfile
import time
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path, PurePosixPath

import msgspec

from apufleet import __version__
from apufleet_agent.doctor.facts import Rocm
from apufleet_agent.doctor.host_facts import CLIENT_VARIABLES, read_host
from apufleet_agent.doctor.rocm_copies import IN_CAPTURE
from apufleet_agent.runtimes.fingerprints import BOOT_PARAMETER, host_components
from apufleet_agent.telemetry import files
from apufleet_agent.telemetry.cpu import read_stat
from apufleet_agent.telemetry.descriptors import HIDDEN_IN_CAPTURE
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
_PROCESS = re.compile(rb"(?im)\b(process|proc|thread|task|comm:?) (.{1,64}?)(?= pid |\(\d+\)|$)")
# Where packages put ROCm. Any other folder's name is its owner's choice.
_USUAL_PLACE = re.compile(
    r"(/opt/rocm[-.0-9]*(/core[-.0-9]*)?|/usr(/local)?)?(/lib(64)?(/x86_64-linux-gnu)?)?"
    r"(/ollama/rocm\w*)?"
)
_SHORTEST_STUB = 4
# Below this, accounts are the system's, and often named for their service, such as ollama.
_FIRST_PERSON = 1000
_NOBODY = 65534


def gather(root: Path) -> tuple[dict[str, bytes], list[str]]:
    """Return the files' contents by path below the root, and what could not be read."""
    sampler = Sampler(root)
    extras = Source(lambda: (read_stat(root), host_components(root)))
    kmsg = Source(lambda: gpu_records(root))
    with files.recording() as seen:
        host = read_host(sampler)
        read_together([extras, kmsg])
        for path in ("proc/uptime", files.MARKER):
            files.read_bytes(root / path)
    found = {os.path.relpath(path, root): content for path, content in dict(seen).items()}
    sample, names = host.sample, _private_names(root)
    if host.rocm:
        found[IN_CAPTURE] = msgspec.json.encode([_nameless(copy, names) for copy in host.rocm])
    if sample.clients and sample.clients.hidden:
        found[f"proc/{HIDDEN_IN_CAPTURE}"] = b"%d\n" % sample.clients.hidden
    clients = sample.clients.processes if sample.clients else ()
    for process in clients:
        if process.uses_kfd:
            # The directory alone says that the process has opened KFD.
            found[f"sys/class/kfd/kfd/proc/{process.pid}/pasid"] = b"0\n"
    if sample.kernel_events:
        found["dev/kmsg"] = kmsg.value or b""
    return anonymous(found, names), list(sampler.blind_spots(sample).values())


def _nameless(copy: Rocm, names: Collection[str]) -> Rocm:
    private = _pattern_of(names)
    return replace(
        copy,
        place=copy.place if _USUAL_PLACE.fullmatch(copy.place) else "a private folder",
        packages=tuple(n for n in copy.packages if n.startswith(("rocm-sdk-", "amd-torch"))),
        clients=tuple(
            (pid, private.sub(_REDACTED, name.encode()).decode(errors="replace"))
            for pid, name in copy.clients
        ),
    )


def anonymous(found: Mapping[str, bytes], names: Collection[str]) -> dict[str, bytes]:
    """Remove host and user names, serial numbers, disk ids and other programs' descriptors."""
    private = _pattern_of(names)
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
        elif place.name == "environ":
            content = b"".join(b"%b=%b\0" % pair for pair in CLIENT_VARIABLES.findall(content))
        elif place.name == "properties":
            content = _SERIALS.sub(rb"\1 0", content)
        elif place.name in ("comm", "osrelease"):
            content = private.sub(_REDACTED, content)
        elif place.name == "kmsg":
            content = _without_names(_HOME.sub(b"/home/" + _REDACTED, content), private)
        kept[path] = content
    return kept


def _pattern_of(names: Collection[str]) -> re.Pattern[bytes]:
    """Match each name as a word, and its start where a process's or thread's name is cut off."""
    encoded = sorted((name.encode() for name in names if name), key=len, reverse=True)
    whole = [re.escape(name) + rb"(?![a-z])" for name in encoded]
    cut = [
        re.escape(name[:length]) + rb"(?=:|\s*\Z)"
        for name in encoded
        for length in range(len(name) - 1, _SHORTEST_STUB - 1, -1)
    ]
    return re.compile(rb"(?i)(?<![a-z])(?:%b)" % (b"|".join(whole + cut) or b"(?!)"))


def _without_names(kmsg: bytes, private: re.Pattern[bytes]) -> bytes:
    """Redact process names only, or a host called "gpu" would spoil the driver's own words."""
    return _PROCESS.sub(lambda match: match[1] + b" " + private.sub(_REDACTED, match[2]), kmsg)


def archive(contents: Mapping[str, bytes], missing: Collection[str]) -> bytes:
    """Pack the files as a .tar.gz whose members have no owner."""
    note = [f"Captured by apufleet {__version__}. Give this directory to --root.", *missing]
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as tar:
        for path, content in sorted({**contents, "README": "\n".join(note).encode()}.items()):
            member = tarfile.TarInfo(f"{TOP}/{path}")
            member.size, member.mtime = len(content), int(time.time())
            tar.addfile(member, io.BytesIO(content))
    return packed.getvalue()


def _private_names(root: Path) -> set[str]:
    hosts = {socket.gethostname(), files.read_text(root / "proc/sys/kernel/hostname")}
    people = {user.pw_name for user in pwd.getpwall() if _FIRST_PERSON <= user.pw_uid != _NOBODY}
    with contextlib.suppress(KeyError, OSError):
        people.add(getpass.getuser())
    names = hosts | {host.partition(".")[0] for host in hosts} | people
    return names - {"root", "localhost"}
