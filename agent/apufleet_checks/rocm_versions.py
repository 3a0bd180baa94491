"""Tells a copy of ROCm's version from its names and files. Each gives "" if it cannot."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath

VERSION = r"[0-9]{1,2}\.[0-9]{1,2}(?:\.[0-9]{1,3})?(?:(?:a|rc)[0-9]{1,8})?"
HSA, HIP = "libhsa-runtime64", "libamdhip64"
# Where a Linux distribution puts its own build.
DISTRIBUTIONS = ("/usr/lib64", "/usr/lib/x86_64-linux-gnu", "/lib/x86_64-linux-gnu", "/lib64")
# AMD's packages up to 7.2 end a library's name with the release: .so.1.18.70101 is of 7.1.1.
_HSA_RELEASE = re.compile(rf"{HSA}.*\.so\.1\.[0-9]+\.([1-9])([0-9]{{2}})([0-9]{{2}})\b")
# Other builds of HIP have a build number there, such as .so.7.1.52802.
_HIP_RELEASE = re.compile(rf"{HIP}.*\.so\.([1-9])\.([0-9])\.(?:\1)0(?:\2)([0-9]{{2}})\b")
_HIP_VERSION = re.compile(rf"{HIP}.*\.so\.([0-9]{{1,2}}\.[0-9]{{1,2}}|[1-6]\b)")
# Such as /opt/rocm-7.1.1, /opt/rocm/core-7.14, or Nix's HASH-rocm-runtime-6.4.3.
_NAMED = re.compile(rf"(?:.*-)?(?:rocm|core|rocm-runtime|clr|therock-dist-.*)-({VERSION})(?:-.*)?")


def in_names(libraries: Sequence[str]) -> str:
    for pattern in (_HSA_RELEASE, _HIP_RELEASE):
        for name in libraries:
            if match := pattern.match(name):
                return ".".join(str(int(number)) for number in match.groups())
    return ""


def hip_in_names(libraries: Sequence[str]) -> str:
    """HIP's version, which is not always ROCm's."""
    return next((match[1] for name in libraries if (match := _HIP_VERSION.match(name))), "")


def in_files(manifest: str, version_file: str) -> str:
    """From the text of TheRock's manifest and of .info/version. Only the first dates a nightly."""
    dated = re.search(rf'"rocm_package_version": *"({VERSION})', manifest)
    return match[1] if (match := dated or re.match(rf"\s*({VERSION})", version_file)) else ""


def in_folder(place: str, hip: str) -> str:
    """From a folder's name, unless that is too low to be the version of the ROCm inside."""
    named = (m[1] for part in reversed(PurePosixPath(place).parts) if (m := _NAMED.fullmatch(part)))
    return next((each for each in named if _numbers(each) >= max([5], _numbers(hip))), "")


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall("[0-9]+", version)]
