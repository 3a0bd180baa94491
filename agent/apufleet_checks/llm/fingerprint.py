"""A build of llama.cpp's part of the fingerprint, from a listing of its files."""

import hashlib
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatch

from apufleet_checks import rocm_versions
from apufleet_checks.llm.build_files import File, Listing

UNKNOWN = "unknown"
_BACK_END = re.compile(r"libggml-(?!base\b)([a-z0-9]+)")
_DRIVERS = {"radeon": "radv", "amdvlk": "amdvlk", "lvp": "lavapipe"}
_SHOWN = 12


def components(listing: Listing) -> dict[str, str]:
    """They have no paths but those in variables, so that the same build gives the same anywhere."""
    back_ends, environment = _back_ends(listing), variables(listing)
    wrappers = listing.having("wrapper")
    build = listing.having("llama-server", "llama-bench", "library")
    found = {
        "llama.cpp": _digest(build or wrappers) or UNKNOWN,
        "llama.cpp.backend": ",".join(sorted(back_ends)) or UNKNOWN,
        "llama.cpp.wrapper": _digest(wrappers) if build else "",
        "llama.cpp.unloadable": "; ".join(
            f"{os.path.basename(path)} lacks{absent}" for path, absent in listing.said("unloadable")
        ),
        "llama.cpp.read_without": ",".join(tool for (tool,) in listing.said("lacks")),
    }
    if "vulkan" in back_ends:
        found |= _vulkan(listing, environment)
    if "hip" in back_ends:
        found |= _rocm(listing)
    # An empty variable is still there, which is all that ggml asks of many.
    found |= {f"env.{name}": value or '""' for name, value in environment.items()}
    return {name: value for name, value in found.items() if value}


def variables(listing: Listing) -> dict[str, str]:
    pairs = ("\t".join(line).partition("=") for line in listing.said("variable"))
    return {name: value for name, _, value in sorted(pairs)}


def watched_paths(listing: Listing) -> list[str]:
    named = (path for paths in listing.said("watch") for path in paths)
    return sorted({*named, *(file.path for file in listing.files)})


def _digest(files: Iterable[File]) -> str:
    joined = " ".join(sorted({file.value for file in files}))
    return joined and hashlib.sha256(joined.encode()).hexdigest()[:_SHOWN]


def _back_ends(listing: Listing) -> set[str]:
    """A static build has no libraries of its own, and shows only what it links to."""
    if not listing.having("llama-server", "llama-bench"):
        return set()
    unloadable = {path for path, _ in listing.said("unloadable")}
    loaded = (file.path for file in listing.having("library") if file.path not in unloadable)
    found = {match[1] for path in loaded if (match := _BACK_END.match(os.path.basename(path)))}
    if not found and ["ldd"] in listing.said("lacks"):
        return set()
    found |= {name for (name,) in listing.said("uses")}
    return found | {"cpu"} | ({"hip"} if listing.having("rocm") else set())


def _vulkan(listing: Listing, environment: Mapping[str, str]) -> dict[str, str]:
    if ["grep"] in listing.said("lacks"):
        return {"vulkan.driver": UNKNOWN}
    libraries: dict[str, str] = {}
    for manifest, library in listing.said("manifest"):
        if _is_enabled(os.path.basename(manifest), environment):
            libraries.setdefault(_driver_name(library), library)
    driver = _chosen_driver(list(libraries), environment, bool(listing.said("amd-layer")))
    found = {"vulkan.driver": driver}
    for file in listing.having("driver"):
        if file.path == libraries.get(driver):
            # With no version in it, its hash still shows an upgrade.
            version = file.value.removeprefix("Mesa ") if "." in file.value else file.value[:_SHOWN]
            found["amdvlk" if driver == "amdvlk" else "mesa"] = version
    return found


def _driver_name(library: str) -> str:
    name = os.path.basename(library)
    known = (driver for part, driver in _DRIVERS.items() if part in name)
    return next(known, re.sub(r"^lib(vulkan_|GLX_|EGL_)?|\.so.*", "", name))


def _is_enabled(manifest: str, environment: Mapping[str, str]) -> bool:
    def matches(patterns: str) -> bool:
        return any(fnmatch(manifest.lower(), each) for each in patterns.lower().split(","))

    if selected := environment.get("VK_LOADER_DRIVERS_SELECT"):
        return matches(selected)
    return not matches(environment.get("VK_LOADER_DRIVERS_DISABLE", ""))


def _chosen_driver(names: Sequence[str], environment: Mapping[str, str], has_layer: bool) -> str:
    """AMDVLK's layer hides RADV unless told otherwise. Where ggml sees both, it takes RADV."""
    hides = has_layer and "DISABLE_LAYER_AMD_SWITCHABLE_GRAPHICS_1" not in environment
    if "amdvlk" in names and hides and environment.get("AMD_VULKAN_ICD") != "RADV":
        return "amdvlk"
    for_amd = (name for name in ("radv", "amdvlk") if name in names)
    return next(for_amd, ",".join(sorted(names)) or "none")


def _rocm(listing: Listing) -> dict[str, str]:
    files = listing.having("rocm")
    # What talks to the kernel is the HSA library, which people swap for a newer one.
    releases = sorted(listing.said("release"), key=lambda each: rocm_versions.HSA not in each[0])
    if not releases:
        return {"rocm": UNKNOWN}
    path, wheel, filed, manifest = releases[0][:4]
    place = os.path.dirname(path)
    names = [os.path.basename(file.real) for file in files if os.path.dirname(file.real) == place]
    hip, released = rocm_versions.hip_in_names(names), rocm_versions.in_names(names)
    found = {"hip": hip, "rocm.libraries": _digest(files)}
    if place in rocm_versions.DISTRIBUTIONS and not released:
        return found | {"rocm": UNKNOWN, "rocm.origin": "distribution"}
    version = (
        released
        or wheel.removeprefix("rocm_sdk_core-").removesuffix(".dist-info")
        or rocm_versions.in_files(manifest, filed)
        or rocm_versions.in_folder(place, hip)
    )
    return found | {"rocm": version or UNKNOWN}


def access(listing: Listing, kfd: str, render_nodes: Mapping[str, str]) -> dict[str, object]:
    """As access.gpu_access, for nodes that the listing has tested. `render_nodes` give paths."""
    obstacles = {}
    for path, state, *user in listing.said("node"):
        closed = f"{path} {state} is closed to {''.join(user)}"
        said = {"open": "", "absent": f"{path} does not exist"}.get(state, closed)
        obstacles[path] = said and f"{said}, where llama.cpp runs"
    render = {name: obstacles[path] for name, path in render_nodes.items()}
    # A device cgroup shows as a closed node.
    return {"kfd": obstacles[kfd], "render": render, "denied_nodes": []}
