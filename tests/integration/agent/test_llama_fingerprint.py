"""The fingerprint of a build of llama.cpp, and the doctor's view of it."""

import json
import os
import shutil

import pytest

from apufleet.stacks import describe, differences
from apufleet_agent.simulation import SimulatedHost
from tests.support.fleet import run
from tests.support.planted_llama import detached_launcher, llama_folder
from tests.support.stand_in_llama import script, shared_object, target


def components(directory, folder, **options):
    inventory = target(directory, folder, **options).inventory()
    assert not inventory.problem
    return inventory.components


def add_driver(share, manifest, library, text, named=None):
    shared_object(library, text=text)
    content = json.dumps({"ICD": {"library_path": named or str(library)}})
    return script(share / "vulkan/icd.d" / manifest, content)


def only_tools(directory, *without, **replaced):
    """A PATH that lacks some tools, and has scripts in place of others."""
    directory.mkdir()
    for name in ("env", "grep", "ldd", "ls", "od", "readlink", "sha256sum", "stat", "tr"):
        if name in replaced:
            script(directory / name, f"#!/bin/sh\n{replaced[name]}\n")
        elif name not in without:
            (directory / name).symlink_to(shutil.which(name))
    return {"PATH": directory}


@pytest.fixture(scope="module")
def vulkan(tmp_path_factory):
    """As in the official releases, the back end is loaded from beside the program."""
    top = tmp_path_factory.mktemp("vulkan build")
    loader = shared_object(top / "lib/libvulkan.so.1")
    shared_object(top / "bin/libggml-vulkan.so", loader)
    return shared_object(top / "bin/llama-server", shared_object(top / "lib/libllama.so")).parent


def hip_build(top, rocm, hip, hsa):
    runtime = shared_object(rocm / hip, shared_object(rocm / hsa))
    shared_object(top / "libggml-hip.so", runtime)
    return shared_object(top / "llama-server").parent


def test_the_same_build_is_the_same_anywhere_and_is_read_once(tmp_path, vulkan):
    copy = shutil.copytree(vulkan, tmp_path / "copy")
    first = components(tmp_path, copy, env={"GGML_VK_DISABLE_F16": 1, "HF_TOKEN": "secret"})
    assert first.pop("env.GGML_VK_DISABLE_F16") == "1"
    assert first == components(tmp_path / "other", vulkan, launcher=[detached_launcher(tmp_path)])
    assert first["llama.cpp.backend"] == "cpu,vulkan"
    failing = only_tools(tmp_path / "tools", sha256sum="exit 1")
    assert components(tmp_path, copy, env=failing)["llama.cpp"] == first["llama.cpp"]
    with (library := copy / "libggml-vulkan.so").open("ab") as file:
        file.write(b"\0")
    assert target(tmp_path, copy, env=failing).inventory().problem == f"cannot read {library}"
    inventory = target(tmp_path, copy).inventory()
    assert inventory.components["llama.cpp"] != first["llama.cpp"]
    assert {str(library), str(copy)} <= set(inventory.watch)


def test_the_vulkan_driver_is_the_one_that_the_loader_would_choose(tmp_path, vulkan):
    share, libraries = tmp_path / "share", tmp_path / "lib"
    env = {"XDG_DATA_DIRS": share, "LD_LIBRARY_PATH": libraries}

    def driver(**more):
        found = components(tmp_path, vulkan, env=env | more)
        return found["vulkan.driver"], found.get("mesa") or found.get("amdvlk")

    assert driver() == ("none", None)
    lavapipe = add_driver(share, "lvp_icd.json", libraries / "libvulkan_lvp.so", "Mesa 25.0.7")
    assert driver() == ("lavapipe", "25.0.7")
    radv = (share, "radeon_icd.x86_64.json", libraries / "libvulkan_radeon.so")
    add_driver(*radv, "Mesa 26.1.6-1%s", named="libvulkan_radeon.so")
    narrow = add_driver(share, "radeon_icd.i686.json", share / "libvulkan_radeon.so", "Mesa 1.2.3")
    (share / "libvulkan_radeon.so").write_bytes(b"\x7fELF\1 Mesa 1.2.3")
    before = target(tmp_path, vulkan, env=env).inventory()
    assert {str(radv[2]), str(narrow.parent)} <= set(before.watch)
    add_driver(*radv, "Mesa 26.2.3%s", named="../../../lib/libvulkan_radeon.so")
    after = components(tmp_path, vulkan, env=env)
    assert describe(differences(before.components, after)) == "mesa 26.1.6-1 -> 26.2.3"
    amd = add_driver(tmp_path / "amd", "amd_icd64.json", libraries / "amdvlk64.so", "2025.Q2.1")
    env["VK_ADD_DRIVER_FILES"] = amd
    assert driver() == ("radv", "26.2.3")
    script(share / "vulkan/implicit_layer.d/amd_icd64.json", "{}")
    assert driver() == ("amdvlk", "2025.Q2.1")
    assert driver(AMD_VULKAN_ICD="RADV") == driver(VK_LOADER_DRIVERS_DISABLE="AMD_*")
    assert driver(AMD_VULKAN_ICD="RADV") == ("radv", "26.2.3")
    assert driver(VK_ICD_FILENAMES=lavapipe) == ("lavapipe", "25.0.7")
    assert driver(VK_ICD_FILENAMES=lavapipe, VK_DRIVER_FILES=amd.parent)[0] == "amdvlk"


@pytest.mark.parametrize(
    ("place", "hsa", "file", "text", "version"),
    [
        ("rocm/lib", "1.18.70101", "", "", "7.1.1"),
        ("rocm/lib", "1", "rocm/.info/version", "7.2.3-90\n", "7.2.3"),
        (
            "rocm/lib",
            "1",
            "rocm/share/therock/therock_manifest.json",
            '{"a": 1, "rocm_package_version": "7.14.0a20260610"}',
            "7.14.0a20260610",
        ),
        ("_rocm_sdk_core/lib", "1", "rocm_sdk_core-10.1.0.dist-info/RECORD", "", "10.1.0"),
        ("build", "1", "", "", "unknown"),
    ],
)
def test_rocm_is_the_copy_that_the_build_links_to(tmp_path, place, hsa, file, text, version):
    names = ("libamdhip64.so.7", f"libhsa-runtime64.so.{hsa}")
    folder = hip_build(tmp_path / "build", tmp_path / place, *names)
    if file:
        script(tmp_path / file, text)
    found = components(tmp_path, folder)
    assert (found["llama.cpp.backend"], found["rocm"]) == ("cpu,hip", version)
    shared_object(tmp_path / place / names[1], text="patched")
    changes = differences(found, components(tmp_path, folder))
    assert [each.component for each in changes] == ["rocm.libraries"]
    (tmp_path / place / names[0]).unlink()
    found = components(tmp_path, folder)
    assert found["llama.cpp.backend"] == "cpu"
    assert found["llama.cpp.unloadable"] == "libggml-hip.so lacks libamdhip64.so.7"


@pytest.mark.parametrize(
    "line", ['exec "$(dirname "$0")/../real/llama-server" "$@"', "~/real/llama-server $@"]
)
def test_a_wrapper_is_followed_and_not_run(tmp_path, vulkan, line):
    (tmp_path / "real").symlink_to(vulkan)
    wrapper = script(tmp_path / "bin/llama-server", f"#!/bin/sh\ntouch ~/ran\n{line}\n")
    found = components(tmp_path, wrapper.parent)
    assert found.pop("llama.cpp.wrapper")
    assert found == components(tmp_path, vulkan)
    script(wrapper, '#!/bin/sh\ntouch ~/ran\nexec "$SERVER" "$@"\n')
    assert components(tmp_path, wrapper.parent)["llama.cpp.backend"] == "unknown"
    assert not (tmp_path / "ran").exists()


def test_a_missing_tool_is_named_and_a_failing_one_changes_nothing(tmp_path, vulkan):
    whole = components(tmp_path, vulkan)
    for tool, hashed in (("ldd", True), ("grep", True), ("sha256sum", False)):
        found = components(tmp_path, vulkan, env=only_tools(tmp_path / tool, tool))
        assert found["llama.cpp.read_without"] == tool
        assert found["llama.cpp"] == (whole["llama.cpp"] if hashed else "unknown")
    glitch = only_tools(tmp_path / "glitch", ldd="echo fork: retry >&2; exit 1")
    assert "ldd failed" in target(tmp_path, vulkan, env=glitch).inventory().problem


def test_what_cannot_run_is_a_problem(tmp_path, vulkan):
    def problem(folder, **options):
        return target(tmp_path, folder, **options).inventory().problem

    assert problem(tmp_path / "no") == f"there is no folder {tmp_path}/no"
    assert problem(tmp_path) == f"there is no llama-server in {tmp_path}"
    launcher = script(tmp_path / "toolbox", "#!/bin/sh\necho no such container >&2; exit 1\n")
    assert "no such container" in problem(vulkan, launcher=[launcher])
    shared_object(tmp_path / "llama-server", library := shared_object(tmp_path / "libllama.so"))
    library.unlink()
    assert "cannot start, for want of libllama.so" in problem(tmp_path)


def test_the_doctor_looks_from_behind_the_launcher(tmp_path):
    host = SimulatedHost(tmp_path / "root")
    (host.root / "dev/kfd").unlink()
    names = ("libamdhip64.so.7", "libhsa-runtime64.so.1.18.70101")
    folder = hip_build(tmp_path / "build", tmp_path / "rocm/lib", *names)
    # The stand-in cannot be run, so the probe gets a wrapper that answers for it.
    script(tmp_path / "bin/llama-server", f"#!/bin/sh\nexit\n{folder}/llama-server\n")
    (config := tmp_path / "agent.toml").write_text(
        '[runtimes.box]\nllama_cpp = "bin"\nlauncher = "env GGML_CUDA_ENABLE_UNIFIED_MEMORY="\n'
    )
    done = run("apufleet-agent", "doctor", "--root", host.root, "--config", config)
    assert done.returncode == 1
    for text in ("rocm 7.1.1", "FAIL kfd-access", "WARN unified-memory", "WARN old-rocm"):
        assert text in done.stdout
    assert "does not exist, where llama.cpp runs" in done.stdout


def test_with_no_runtime_named_the_doctor_finds_llama_cpp_and_says_so(tmp_path):
    host = SimulatedHost(tmp_path / "root")
    env = {"PATH": f"{llama_folder()}:{os.environ['PATH']}", "VK_DRIVER_FILES": "/none"}
    done = run("apufleet-agent", "doctor", "--root", host.root, "--runtime", "llama-cpp", env=env)
    assert done.returncode == 1
    for text in ("llama-server is on PATH", "back ends blas,cpu,vulkan", "FAIL no-gpu-driver"):
        assert text in done.stdout
    assert "torch" not in done.stdout.replace(str(tmp_path), "")


def test_the_daemon_takes_no_llama_cpp_that_it_was_not_given(fleet, light):
    collector = fleet.collector()
    fleet.agent("a", collector, python=light, env={"PATH": f"{llama_folder()}:/usr/bin:/bin"})
    with collector.client() as client:
        assert [each.source for each in client.host("a").runtimes] == [str(light)]
