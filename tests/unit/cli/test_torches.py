"""The demo's search for a torch, in environments whose torch must never be imported."""

import venv

import pytest

from apufleet.errors import InvalidInput, Unavailable
from apufleet_cli.demo import torches


def add_torch(env, version, hip=None):
    (package := next(env.glob("lib/python*/site-packages")) / "torch").mkdir()
    (package / "__init__.py").write_text("import os; os.abort()")
    (package / "version.py").write_text(
        f"__version__ = {version!r}\nhip: Optional[str] = {hip!r}\n"
    )


@pytest.fixture
def python(tmp_path):
    def python(name, version=None, hip=None):
        venv.create(tmp_path / name, symlinks=True)
        if version:
            add_torch(tmp_path / name, version, hip)
        return str(tmp_path / name / "bin/python")

    return python


def test_the_first_usable_torch_wins_unless_a_gpu_needs_rocm(python):
    cpu, rocm = python("cpu", "2.10.0+cpu"), python("rocm", "2.9.1+rocm7", hip="7.1")
    pythons = ["no-such-python", python("bare"), python("old", "2.3.1"), cpu, rocm]
    assert torches.find(pythons, prefer_rocm=False) == torches.Torch(cpu, "2.10.0+cpu", False)
    assert torches.find(pythons, prefer_rocm=True) == torches.Torch(rocm, "2.9.1+rocm7", True)
    assert torches.find(pythons[:4], prefer_rocm=True).python == cpu
    assert torches.find(pythons[:3], prefer_rocm=False) is None


def test_an_active_environment_comes_first(python, tmp_path, monkeypatch):
    active = python("active", "2.4.0")
    monkeypatch.setenv("VIRTUAL_ENV", str(tmp_path / "active"))
    assert torches.find(torches.candidates(tmp_path), prefer_rocm=False).python == active


def test_a_named_python_that_will_not_do_says_why(python, tmp_path):
    for name, cause in [
        (str(tmp_path), "is not a program"),
        ("true", "does not run as Python"),
        (python("bare"), "has no torch"),
        (python("old", "2.3.1"), "at least Python 3.10 and torch 2.4"),
    ]:
        with pytest.raises(InvalidInput, match=cause):
            torches.look(name)


def test_installing_keeps_a_torch_that_is_there(python, tmp_path, monkeypatch):
    monkeypatch.setattr(torches, "_succeeds", lambda *command: pytest.fail(f"ran {command}"))
    python("env", "2.5.0+rocm6.2", hip="6.2")
    assert torches.install(tmp_path / "env").is_rocm


def test_the_cpu_build_is_tried_before_the_large_one(python, tmp_path, monkeypatch):
    commands = []
    monkeypatch.setattr(torches, "_succeeds", lambda *command: commands.append(command))
    own = python("env")
    (tmp_path / "env/bin/pip").touch()
    with pytest.raises(Unavailable, match="could not install torch"):
        torches.install(tmp_path / "env")
    assert {command[0] for command in commands} == {own}
    assert [command[-1].endswith("cpu") for command in commands] == [True, True, False]


def test_a_gpu_is_a_device_bound_to_amdgpu(tmp_path):
    (tmp_path / "sys/bus/pci/drivers/amdgpu/module").mkdir(parents=True)
    assert not torches.has_amd_gpu(tmp_path)
    (tmp_path / "sys/bus/pci/drivers/amdgpu/0000:c5:00.0").mkdir()
    assert torches.has_amd_gpu(tmp_path)
