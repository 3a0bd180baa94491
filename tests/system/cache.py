"""What is slow to fetch or build, kept between runs below .tools or SYSTEM_TEST_CACHE."""

import hashlib
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from tests.support.programs import ROOT, conda_torch, missing, program

# A folder of its own, since what is in it gets removed.
CACHE = Path(os.environ.get("SYSTEM_TEST_CACHE") or ROOT / ".tools", "apufleet-system").absolute()
# That of the root's Debian.
PYTHON = "3.13"
TORCH = "2.4.1"


def _fetch(name, arguments):
    done = subprocess.run(arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        last = "\n".join(done.stdout.strip().splitlines()[-10:])
        missing(f"cannot fetch {name} (status {done.returncode}): {last}")


def _kept(name, recipe, command):
    """The folder that `command(folder)` fills, made anew whenever the recipe's text changes."""
    folder, stamp = CACHE / name, CACHE / f"{name}.made"
    digest = hashlib.sha256(recipe.encode()).hexdigest()
    CACHE.mkdir(mode=0o700, parents=True, exist_ok=True)
    # The Debian has setuid-root programs, which get no security updates.
    CACHE.chmod(0o700)
    if not (stamp.exists() and stamp.read_text() == digest):
        arguments = command(folder)
        stamp.unlink(missing_ok=True)
        shutil.rmtree(folder, ignore_errors=True)
        _fetch(name, arguments)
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
    # The script looks for micromamba only where this torch is not there yet.
    _fetch("torch", [ROOT / "scripts/install_conda_torch.sh", TORCH])
    return conda_torch(TORCH).parents[1].resolve()


def kubernetes():
    packages = ["etcd", "kubernetes-server", "kubernetes-client", "kubernetes-helm"]

    def fetch(folder):
        options = ["--quiet", "--yes", "--override-channels", "--channel", "conda-forge"]
        return [program("micromamba"), "create", "--prefix", folder, *options, *packages]

    return _kept("kubernetes", str(packages), fetch) / "bin"
