"""One machine for all the tests, with both services installed as the guide has it."""

import shutil
import tempfile
from pathlib import Path

import pytest

from tests.support.programs import ROOT, program
from tests.system import cache
from tests.system.installed import SIMULATED, VENV, Installed
from tests.system.machine import Machine

SOURCES = ("pyproject.toml", "README.md", "requirements-dev.txt", ".dockerignore")
SOURCES += ("proto", "agent", "collector", "deploy")
CONDA = "/home/alice/conda"
SETTINGS = {
    "/etc/hosts": "127.0.0.1 localhost halo\n",
    "/etc/pip.conf": "[global]\nno-index = true\nfind-links = /srv/wheels\n",
    "/etc/docker/daemon.json": (
        '{"bridge": "none", "iptables": false, "ip6tables": false, "ip-forward": false}'
    ),
    # The machine may have no pids controller, and cannot raise its limits.
    "/etc/containers/containers.conf": (
        '[containers]\npids_limit = 0\ndefault_ulimits = ["nofile=1024:1024", "nproc=4096:4096"]\n'
    ),
}


@pytest.fixture(scope="session")
def machine():
    # Not pytest's own folder, which it would keep.
    with tempfile.TemporaryDirectory(prefix="apufleet-system-") as directory:
        machine = Machine(Path(directory))
        for name in ("apt-get", "nsenter"):
            program(name)
        # The slowest comes last, so that a skip comes early.
        torch, wheels, root = cache.torch(), cache.wheels(), cache.debian()
        for name in SOURCES:
            machine.share(ROOT / name, f"/srv/apufleet/{name}")
        machine.share(root / "base", "/srv/base")
        machine.share(wheels, "/srv/wheels")
        machine.share(torch, CONDA)
        (simulated := machine.directory / "simulated").mkdir()
        machine.share(simulated, SIMULATED)
        if client := shutil.which("docker"):
            machine.share(client, "/srv/docker")
        try:
            machine.boot(root / "host")
            for path, text in SETTINGS.items():
                machine.write(path, text)
            machine.run("hostname halo; echo halo >/etc/hostname")
            yield machine
        finally:
            machine.close()


@pytest.fixture(scope="session")
def installation(machine):
    """What the script printed for the agent, whose torch is in a venv in a private home."""
    venv = f"{CONDA}/bin/python -m venv --without-pip --system-site-packages {VENV}"
    machine.run(venv, "alice")
    return machine.run(
        "cd /srv/apufleet; deploy/install.sh collector; apufleet tokens create |"
        f"deploy/install.sh --collector localhost --token-file - --python {VENV} --containers"
    )


@pytest.fixture(scope="session")
def installed(machine, installation):
    installed = Installed(machine)
    installed.configure()
    return installed


@pytest.fixture(scope="session")
def base_image(machine):
    """A Debian with Python and pip, as a tar file for an engine to import."""
    machine.run(
        "tar -C /srv/base --exclude=./var/lib/apt --exclude=./var/cache -cf /srv/base.tar ."
    )
    return "/srv/base.tar"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    machine = item.funcargs and item.funcargs.get("machine")
    if report.failed and machine and machine.is_up:
        report.sections.append(
            ("journal", machine.run("journalctl -n 40 -o cat -u 'apufleet-*'", status=None))
        )
    return report
