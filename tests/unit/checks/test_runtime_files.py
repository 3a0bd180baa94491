import os
import subprocess
import sys

import pytest

from apufleet_checks import inventory, kernel_cache, variables
from tests.support.programs import program


def test_the_cache_loses_its_oldest_files_first(tmp_path):
    for age, name in enumerate(["new", "middle", "old"]):
        (tmp_path / name).write_bytes(bytes(100))
        os.utime(tmp_path / name, (1e9 - age, 1e9 - age))
    kernel_cache.prune(tmp_path, 250)
    assert sorted(os.listdir(tmp_path)) == ["middle", "new"]


def test_inventory_reads_a_rocm_wheel_from_its_files(tmp_path, monkeypatch):
    (tmp_path / "torch/lib").mkdir(parents=True)
    (tmp_path / "torch/version.py").write_text(
        "__version__ = '2.11.0+rocm7.14.0'\ncuda: Optional[str] = None\n"
        "hip: Optional[str] = '7.14.1'\n"
    )
    for name in ("libaotriton_v2.so", "libaotriton_v2.so.0.12.50"):
        (tmp_path / "torch/lib" / name).touch()
    for name in ("rocm_sdk_device_gfx1151-7.14.0", "requests-2.0"):
        (tmp_path / f"{name}.dist-info").mkdir()
    monkeypatch.setattr(inventory, "torch_directory", lambda: tmp_path / "torch")
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    found = inventory.components()
    assert found["torch"] == "2.11.0+rocm7.14.0"
    assert (found["hip"], found["aotriton"]) == ("7.14.1", "0.12.50")
    assert [name for name in found if "package" in name] == ["package.rocm-sdk-device-gfx1151"]
    assert "cuda" not in found


def test_each_user_has_a_cache_and_does_not_pay_for_anothers(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    theirs = kernel_cache.use(tmp_path, 100)
    (theirs / "kernel").write_bytes(bytes(100))
    monkeypatch.setattr(os, "geteuid", lambda: 54321)
    monkeypatch.setattr(kernel_cache, "is_writable", lambda path: path != str(theirs))
    ours = kernel_cache.use(tmp_path, 100)
    (ours / "kernel").write_bytes(bytes(100))
    kernel_cache.prune(tmp_path, 100)
    assert len(list(tmp_path.glob("*/kernel"))) == 2


def test_each_build_has_its_own_kernel_cache_and_list_of_compiled_cases(tmp_path, monkeypatch):
    def use(**components):
        monkeypatch.setattr(os, "environ", {})
        monkeypatch.setattr(inventory, "components", lambda: components)
        directory = kernel_cache.use(tmp_path, 1 << 20)
        assert os.environ["MIOPEN_CUSTOM_CACHE_DIR"] == str(directory / "miopen")
        return directory

    first = use(torch="2.11", rocm="7.2")
    kernel_cache.CompiledCases(first).add("a/b")
    assert use(torch="2.11", rocm="7.2", **{"env.HSA_XNACK": "1"}) == first
    assert "a/b" in kernel_cache.CompiledCases(first)
    others = {use(torch="2.12", rocm="7.2"), use(torch="2.11", rocm="7.14")}
    assert len(others - {first}) == 2
    assert all("a/b" not in kernel_cache.CompiledCases(other) for other in others)


@pytest.mark.parametrize(("suffix", "version"), [(".0.11.2", "0.11.2"), ("", "unknown")])
def test_a_system_aotriton_is_found_by_what_torch_links_to(tmp_path, suffix, version):
    system, own = tmp_path / "rocm lib", tmp_path / "torch/lib"
    system.mkdir()
    own.mkdir(parents=True)
    shared = [program("gcc"), "-shared", "-x", "c", os.devnull, "-x", "none", "-o"]
    real = system / f"libaotriton_v2.so{suffix}"
    subprocess.run([*shared, real, "-Wl,-soname,libaotriton_v2.so"], check=True)
    if suffix:
        (system / "libaotriton_v2.so").symlink_to(real)
    linked = ["-Wl,--no-as-needed", real, f"-Wl,-rpath,{system}"]
    subprocess.run([*shared, own / "libtorch_hip.so", *linked], check=True)
    assert inventory.aotriton_version(own.parent) == version


def test_only_variables_that_matter_are_reported():
    environment = {"HSA_XNACK": "1", "ROCM_PATH": "/r", "HF_TOKEN": "secret", "PATH": "/bin"}
    assert variables.that_matter(environment) == {"HSA_XNACK": "1", "ROCM_PATH": "/r"}


def test_the_agent_and_the_inventory_never_import_torch():
    source = (
        "import sys, apufleet_agent.main, apufleet_agent.daemon.serve, apufleet_agent.jobs.local\n"
        "from apufleet_checks import inventory, worker\n"
        "assert 'torch' in inventory.components() and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", source], check=True)
