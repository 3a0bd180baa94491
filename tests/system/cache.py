"""What is slow to fetch or build, kept between runs in .tools/system or SYSTEM_TEST_CACHE."""

import hashlib
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from tests.support.programs import ROOT, conda_torch, program

CACHE = Path(os.environ.get("SYSTEM_TEST_CACHE") or ROOT / ".tools/system").absolute()
# That of the root's Debian.
PYTHON = "3.13"
TORCH = "2.4.1"


def _kept(name, recipe, command):
    """The folder that `command(folder)` fills, made anew whenever the recipe's text changes."""
    folder, stamp = CACHE / name, CACHE / f"{name}.made"
    digest = hashlib.sha256(recipe.encode()).hexdigest()
    if not (stamp.exists() and stamp.read_text() == digest):
        arguments = command(folder)
        CACHE.mkdir(parents=True, exist_ok=True)
        stamp.unlink(missing_ok=True)
        shutil.rmtree(folder, ignore_errors=True)
        subprocess.run(arguments, check=True)
        stamp.write_text(digest)
    return folder


def debian():
    script = ROOT / "scripts/build_system_root.sh"

    def build(folder):
        program("apt-get")
        return [script, folder]

    return _kept("root", script.read_text(), build)


def wheels():
    """All that installing apufleet takes, since the machine has no network."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    wanted = ["hatchling", *project["dependencies"], *extras["collector"], *extras["postgres"]]
    wanted = [each for each in wanted if not each.startswith("apufleet")]
    lock = ROOT / "requirements-dev.txt"
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
    download += ["--python-version", PYTHON, "--constraint", lock, *wanted]
    return _kept("wheels", f"{wanted}{lock.read_text()}", lambda to: [*download, "--dest", to])


def torch():
    """A whole environment, which runs wherever it is mounted."""
    if shutil.which("micromamba"):
        subprocess.run([ROOT / "scripts/install_conda_torch.sh", TORCH], check=True)
    return conda_torch(TORCH).parents[1].resolve()


def kubernetes():
    packages = ["etcd", "kubernetes-server", "kubernetes-client", "kubernetes-helm"]

    def fetch(folder):
        options = ["--quiet", "--yes", "--override-channels", "--channel", "conda-forge"]
        return [program("micromamba"), "create", "--prefix", folder, *options, *packages]

    return _kept("kubernetes", str(packages), fetch) / "bin"
