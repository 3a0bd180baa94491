"""The package as users install it: outside the checkout, without torch or development tools.

pip really builds and installs it. Dependencies are linked from this environment instead of being
downloaded, and only those that the package declares, so a missing declaration still shows.
"""

import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
import tomllib
import venv

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import tests.support.fleet
from tests.support.fleet import run
from tests.support.programs import ROOT

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
BASE = PYPROJECT["project"]["dependencies"]
COLLECTOR = PYPROJECT["project"]["optional-dependencies"]["collector"]
JOB = ["probe", "transfer", "matmul", "--param", "sizes=32", "--param", "buffers=1KiB", "--json"]


def call(*command, **options):
    return subprocess.run(command, check=True, stdin=subprocess.DEVNULL, **options)


def closure(requirements):
    """The installed distributions that these requirements lead to."""
    pending, found = [Requirement(text) for text in requirements], {}
    while pending:
        wanted = pending.pop()
        key = (canonicalize_name(wanted.name), frozenset(wanted.extras))
        if key not in found:
            found[key] = importlib.metadata.distribution(wanted.name)
            for needed in map(Requirement, found[key].requires or ()):
                extras = ({"extra": extra} for extra in ("", *wanted.extras))
                if not needed.marker or any(map(needed.marker.evaluate, extras)):
                    pending.append(needed)
    return found.values()


def link(requirements, site):
    for distribution in closure(requirements):
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(distribution.locate_file(top))


def environment(path, requirements):
    venv.create(path, symlinks=True)
    link(requirements, next(path.glob("lib/python*/site-packages")))
    return path / "bin/python"


def importable(python, *modules):
    code = "import importlib.util, sys; print(*filter(importlib.util.find_spec, sys.argv[1:]))"
    return call(python, "-Ic", code, *modules, capture_output=True, text=True).stdout.split()


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of the sources as they are now, committed or not."""
    path = tmp_path_factory.mktemp("repository")
    for name in ("proto", "agent", "collector"):
        shutil.copytree(ROOT / name, path / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, path)
    settings = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Sources"]):
        call("git", *settings, *command, cwd=path, env=env)
    return path


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    """Built from the source distribution, so that both are known to be complete."""
    dist = tmp_path_factory.mktemp("dist")
    call(sys.executable, "-m", "build", "--no-isolation", "--outdir", dist, repository)
    return next(dist.glob("*.whl"))


@pytest.fixture(scope="module")
def torch_python(tmp_path_factory):
    python = environment(tmp_path_factory.mktemp("torch"), ["torch"])
    assert importable(python, "torch", "numpy", "apufleet", "apufleet_checks") == ["torch"]
    return python


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Install, and make the tests' helpers run the installed commands."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))

    def install(requirement, dependencies):
        python = environment(tmp_path / "env", dependencies)
        (tools := tmp_path / "tools").mkdir()
        link(["pip", *PYPROJECT["build-system"]["requires"]], tools)
        pip = ["-m", "pip", "install", "--no-index", "--no-build-isolation", "--no-cache-dir"]
        call(python, *pip, requirement, env={**os.environ, "PYTHONPATH": str(tools)})
        assert importable(python, "apufleet", "torch", "pytest") == ["apufleet"]
        monkeypatch.setattr(tests.support.fleet, "BIN", python.parent)
        monkeypatch.setattr(tests.support.fleet, "FORK", False)

    return install


def assert_ran(job):
    assert job["verdict"] in ("VERDICT_PASS", "VERDICT_WARN"), job
    assert {case["check"] for case in job["cases"]} == {"probe", "transfer", "matmul"}


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_the_three_commands_run_a_job(source, request, repository, install, torch_python, fleet):
    if source == "wheel":
        url = request.getfixturevalue("wheel").as_uri()
    else:
        # Older versions of pip refuse a git URL that names no host.
        url = f"git+file://localhost{repository}"
    install(f"apufleet[collector] @ {url}", BASE + COLLECTOR)
    fleet.agent("installed", collector := fleet.collector(), python=torch_python)
    result = collector.cli("submit", *JOB, "--all", "--now", "--wait")
    assert result.returncode == 0, result.stdout + result.stderr
    assert_ran(json.loads(result.stdout)[0])


def test_the_base_install_is_the_agent_and_the_cli(wheel, install, torch_python, fleet):
    collector = fleet.collector()
    install(wheel, BASE)
    fleet.agent("base", collector, python=torch_python)
    assert "base" in collector.cli("hosts").stdout
    local = run("apufleet-agent", "run", *JOB, "--python", torch_python, "--device", "cpu")
    assert local.returncode == 0, local.stdout + local.stderr
    assert_ran(json.loads(local.stdout))
    ports = ["--listen", "127.0.0.1:0", "--http", "127.0.0.1:0"]
    for result in (
        run("apufleet-collector", "serve", "--insecure", *ports),
        run("apufleet", "demo", "--python", torch_python),
    ):
        assert result.returncode in (2, 3)
        assert "apufleet[collector]" in result.stderr
        assert "Traceback" not in result.stderr
