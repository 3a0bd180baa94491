"""deploy/install.sh, run as root on a machine of its own: private mounts, network and processes."""

import json
import os
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support.programs import ROOT, missing, program
from tests.support.waiting import wait_for

PYTHON = f"python3.{sys.version_info.minor}"
SITE = f"lib/{PYTHON}/site-packages"
NAMESPACES = ["unshare", "--mount", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
# Everything that the script writes to is memory, which goes when the first process does.
BOOT = f"""
set -eu
mount -t tmpfs -o mode=755 tmpfs /run
mkdir -p /run/systemd/system /run/etc /run/work /run/packages /run/dist /run/bin
mount --bind "$PACKAGES" /run/packages
cp -r "$ROOT/deploy" "$WHEEL" /run/dist/
{{ echo '#!/usr/bin/{PYTHON} -I'; cat "$ROOT/tests/support/systemctl.py"; }} >/run/bin/systemctl
printf '#!/bin/sh\\ncat /run/stand-in/$2.log' >/run/bin/journalctl
chmod +x /run/bin/*
mount -t overlay -o lowerdir=/etc,upperdir=/run/etc,workdir=/run/work overlay /etc
for path in /opt /var/lib /usr/local/bin /home /srv /tmp; do
    mount -t tmpfs -o mode=755 tmpfs $path
done
chmod 1777 /tmp
/usr/bin/{PYTHON} -c 'import fcntl, socket; fcntl.ioctl(socket.socket(), 0x8914, b"lo".ljust(16, bytes(1)) + bytes([1]) + bytes(23))'
useradd --create-home alice && chmod 700 /home/alice
useradd bob
# With the dependencies already there, pip needs no index.
/usr/bin/{PYTHON} -m venv --without-pip /opt/apufleet
echo /run/packages >/opt/apufleet/{SITE}/dependencies.pth
echo up
exec sleep 600
"""  # noqa: E501
# As uv lays it out: the venv leads through a link to a file and one to a directory.
ALICES_VENV = f"""
cd /home/alice && mkdir -p .local/bin .uv/cpython-3.x.1/bin .uv/cpython-3.x.1/lib
echo secret >notes
cp /usr/bin/{PYTHON} .uv/cpython-3.x.1/bin/ && ln -s /usr/lib/{PYTHON} .uv/cpython-3.x.1/lib/
ln -s cpython-3.x.1 .uv/cpython-3.x && ln -s ~/.uv/cpython-3.x/bin/{PYTHON} .local/bin/
umask 077 && .local/bin/{PYTHON} -m venv --without-pip 'my venv'
echo /run/packages >'my venv/{SITE}/torch.pth'
"""


class Machine:
    def __init__(self, pid):
        self.enter = ["nsenter", "--target", str(pid), "--mount", "--net", "--pid"]

    def run(self, script, user="root", status=0, stdin=""):
        become = ["setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups"]
        env = {"PATH": "/run/bin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "PIP_NO_INDEX": "1"}
        env |= {"HOME": f"/home/{user}", "PIP_CONFIG_FILE": os.devnull, "OMP_NUM_THREADS": "1"}
        done = subprocess.run(
            [*self.enter, *become, "bash", "-ec", script],
            env=env | {"PIP_NO_CACHE_DIR": "1"},
            input=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert done.returncode == status, done.stdout
        return done.stdout

    def install(self, arguments, **options):
        return self.run(
            f"/run/dist/deploy/install.sh --from /run/dist/*.whl {arguments}", **options
        )


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    for name in ("systemd-sysusers", "setfacl", "nsenter", "setpriv"):
        program(name)
    if os.geteuid() or subprocess.run([*NAMESPACES, "true"]).returncode:
        pytest.skip("private namespaces need root, with CAP_SYS_ADMIN")
    if not Path("/usr/bin", PYTHON).exists():
        pytest.skip(f"the system has no {PYTHON} to run these packages on")
    from hatchling.builders.wheel import WheelBuilder

    [wheel] = WheelBuilder(str(ROOT)).build(
        directory=str(tmp_path_factory.mktemp("dist")), versions=["standard"]
    )
    env = {**os.environ, "ROOT": ROOT, "WHEEL": wheel, "PACKAGES": sysconfig.get_path("purelib")}
    command = [*NAMESPACES, "bash", "-c", BOOT]
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as outer:
        try:
            if outer.stdout.readline() != "up\n":
                missing("cannot mount an overlay on /etc")
            first = Path(f"/proc/{outer.pid}/task/{outer.pid}/children").read_text()
            yield Machine(int(first))
        finally:
            outer.kill()


@pytest.mark.slow
def test_a_host_joins_with_one_command_and_a_venv_in_a_private_home(machine):
    machine.install("collector")
    token = next(w for w in machine.run("apufleet tokens create").split() if w.startswith("apf1."))
    machine.run(ALICES_VENV, "alice")
    options = "--collector localhost --name halo --device cpu --python '/home/alice/my venv'"
    assert "The probe passed" in machine.install(f"{options} --token-file -", stdin=token)

    [host] = json.loads(machine.run("apufleet hosts --json"))
    [runtime] = host["runtimes"]
    assert (host["name"], runtime["source"]) == ("halo", "/home/alice/my venv/bin/python")
    assert not runtime.get("problem")
    places = "/etc/apufleet /etc/systemd /var/lib/apufleet-* /run/stand-in /run/systemd"
    machine.run(f"grep -rF -D skip {token.split('.')[2]} {places}", status=1)

    agent = "/proc/$(cat /run/stand-in/apufleet-agent.pid)"
    assert "CapAmb:\t0000000400080004" in machine.run(f"cat {agent}/status")
    assert machine.run(f"ls -A {agent}/root/home/alice").split("\n") == [
        ".local",
        ".uv",
        "my venv",
        "",
    ]
    assert machine.run("stat -c %a /home/alice /var/lib/apufleet-agent{,/holds}").split() == [
        *("700", "711", "1777")
    ]
    for user in ("bob", "apufleet-agent"):
        assert "Permission denied" in machine.run("ls '/home/alice/my venv'", user, status=2)
    machine.run("ls /etc/systemd/system/multi-user.target.wants/apufleet-{agent,collector}.service")
    machine.run("ls /etc/systemd/system/apufleet-background{.socket,@.service}")
    assert "probe" not in machine.run("ls /run/systemd/system/*")

    # systemd itself reads the installed units, and the drop-in as it was meant.
    verify = "systemd-analyze verify --recursive-errors=no apufleet-{agent,collector}.service"
    dump = machine.run(f"SYSTEMD_LOG_LEVEL=debug {verify}")
    assert "BindReadOnlyPaths: -/home/alice/my venv:/home/alice/my venv:rbind" in dump

    # Any user finds the service with no options.
    assert "no agent" not in machine.run("apufleet-agent hold mine --for 1m", "bob")
    shown = machine.run("apufleet-agent status", "bob")
    assert "connected to localhost" in shown
    assert "held" in shown
    wait_for(lambda: "in runtime default" in machine.run("apufleet-agent health", "bob", status=3))

    assert "give a join token" in machine.install("--name other", status=2)
    machine.run("apufleet-collector backup /var/lib/apufleet-collector/copy", "apufleet-collector")

    # Again, with no token: the config stays, and the probe sees what a worker would not read.
    before = machine.run("cat /etc/apufleet/agent.toml")
    machine.run("setfacl -R -b '/home/alice/my venv/lib'")
    assert "could not test inside" in machine.install("", status=3)
    assert machine.run("cat /etc/apufleet/agent.toml") == before


def test_a_private_directory_outside_the_homes_is_covered_and_a_shim_is_seen_through(machine):
    machine.run("install -d -m 700 -o bob /srv/bob")
    shim = shlex.quote('#!/bin/sh\nid -un >/srv/bob/ran; exec /srv/bob/link/bin/python "$@"')
    machine.run(
        f"cd /srv/bob; /usr/bin/{PYTHON} -m venv --without-pip env; ln -s env link\n"
        f"echo {shim} >shim; chmod +x shim",
        "bob",
    )
    expose = f"/usr/bin/{PYTHON} /run/dist/deploy/systemd/expose_python.py"
    first, *_, cover, real, link = machine.run(f"{expose} /srv/bob/shim alice").splitlines()
    assert first == "# /srv/bob/link/bin/python"
    assert cover == 'TemporaryFileSystem="/srv/bob":ro'
    assert real == 'BindReadOnlyPaths=-"/srv/bob/env":"/srv/bob/env"'
    assert link == 'BindReadOnlyPaths=-"/srv/bob/env":"/srv/bob/link"'
    assert machine.run("cat /srv/bob/ran") == "bob\n"

    machine.run(f"echo /home/alice >/srv/bob/env/{SITE}/all.pth", "bob")
    assert "whole of /home/alice" in machine.run(f"{expose} /srv/bob/env alice", status=1)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--token half", "not a whole token"),
        ("--device npu", "gpu or cpu"),
        ("--llama-cpp /home/alice/llama", "the service cannot see"),
        ("--from apufleet", "neither a wheel nor a clone"),
        ("--python", "needs a value"),
        ("collector --name a", "takes only"),
        ("apf1.secret", "unknown argument ;"),
    ],
)
def test_wrong_usage_names_the_cause(machine, arguments, cause):
    assert cause in machine.install(arguments, status=2)
