"""A Debian with systemd as its first process, in namespaces and a cgroup of its own.

It has no network, and writes only to an overlay in the test's folder.
"""

import os
import shlex
import subprocess
from pathlib import Path

from tests.support.programs import missing, program
from tests.support.waiting import wait_for

PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin"
# Their overlays cannot lie on another.
ENGINE_FOLDERS = ("docker", "containerd", "containers")
# The root's own nspawn runs through the root's own loader, so that this machine needs neither.
_BOOT = """
mount -t cgroup2 none /sys/fs/cgroup
mount -t tmpfs none /run
mount -t overlay none -o "lowerdir=$0,upperdir=upper,workdir=work" root
libraries=$(echo "$0"/usr/lib/*-linux-gnu)
exec "$libraries"/ld-linux-*.so.? --library-path "$libraries:$libraries/systemd" \
    "$0/usr/bin/systemd-nspawn" --boot --directory=root --machine=halo --register=no --keep-unit \
    --private-network --link-journal=no --resolv-conf=off --timezone=off --console=passive \
    --capability=CAP_SYSLOG --system-call-filter='@keyring bpf' "$@"
"""


def unshare(*namespaces):
    """A command's prefix. All that the command starts ends with it, and it ends with the tests."""
    prefix = [program("setpriv"), "--pdeathsig=KILL", program("unshare"), *namespaces]
    prefix += ["--pid", "--fork", "--kill-child", "--mount-proc"]
    if (tried := subprocess.run([*prefix, "true"], capture_output=True, text=True)).returncode:
        missing(f"namespaces need root: {tried.stderr.strip()}")
    return prefix


def children(pid):
    return [int(each) for each in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def shell(prefix, script, status=0, **options):
    """What the script printed. With a `status` of None, it may end with any."""
    done = subprocess.run(
        [*prefix, "bash", "-ec", script],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        **options,
    )
    assert status in (None, done.returncode), f"{script}\ngave {done.returncode}:\n{done.stdout}"
    return done.stdout.strip()


class Machine:
    def __init__(self, directory):
        self.directory = directory
        self._unshare = unshare("--mount", "--cgroup")
        mounts = map(str.split, Path("/proc/mounts").read_text().splitlines())
        top = next((place for _, place, kind, *_ in mounts if kind == "cgroup2"), "")
        if not os.access(top, os.W_OK):
            missing("systemd needs a writable cgroup2 tree")
        self._cgroup = Path(top, f"apufleet-test-{os.getpid()}")
        self._outer = self._first = self._root = None
        for name in ("upper", "work", "root", *ENGINE_FOLDERS):
            (directory / name).mkdir(mode=0o755)
        self._binds = [f"--bind={directory / name}:/var/lib/{name}" for name in ENGINE_FOLDERS]

    def share(self, source, target):
        self._binds.append(f"--bind-ro={source}:{target}")

    def boot(self, root):
        self._root = root
        self._cgroup.mkdir()
        enter = ["sh", "-ec", 'echo $$ >"$0/cgroup.procs"; exec "$@"', self._cgroup]
        log = self.directory / "boot.log"
        with log.open("w") as output:
            self._outer = subprocess.Popen(
                [*enter, *self._unshare, "sh", "-ec", _BOOT, root, *self._binds],
                cwd=self.directory,
                env={"PATH": PATH},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )

        def first_process():
            if self._outer.poll() is not None:
                missing(f"systemd cannot boot here: {log.read_text()}")
            found = (pid for nspawn in children(self._outer.pid) for pid in children(nspawn))
            bus = "/proc/{}/root/run/systemd/private"
            return next((pid for pid in found if os.path.exists(bus.format(pid))), None)

        self._first = wait_for(first_process, "systemd")
        self.wait_until("systemctl is-system-running --wait | grep -qE 'running|degraded'")

    def reboot(self):
        self.run("systemctl poweroff", status=None)
        self._outer.wait(120)
        self.close()
        self.boot(self._root)

    @property
    def is_up(self):
        return self._first is not None

    def close(self):
        self._first = None
        if self._outer:
            self._outer.kill()
            self._outer.wait()
        if self._cgroup.exists():
            wait_for(lambda: "populated 0" in (self._cgroup / "cgroup.events").read_text())
            for group, _, _ in os.walk(self._cgroup, topdown=False):
                os.rmdir(group)

    def run(self, script, user="root", status=0):
        enter = [program("nsenter"), f"--target={self._first}", "--all", "--root", "--wd"]
        # So that the command is in a cgroup of the machine's.
        scope = ["systemd-run", "--quiet", "--scope", "--collect", "--expand-environment=no"]
        group = "nogroup" if user == "nobody" else user
        login = ["setpriv", f"--reuid={user}", f"--regid={group}", "--init-groups", "--reset-env"]
        login += ["env", "LANG=C.UTF-8"]
        return shell([*enter, *scope, *login], script, status, env={"PATH": PATH}, umask=0o022)

    def wait_until(self, script, timeout=120):
        """Repeat the script until it succeeds, and return what it then printed."""
        once = f"bash -ec {shlex.quote(script)} >$out 2>&1"
        return self.run(
            f"out=$(mktemp); trap 'cat $out' EXIT\n"
            f"until {once}; do ((SECONDS < {timeout})); sleep 0.1; done"
        )

    def write(self, path, text):
        self.run(f"mkdir -p {Path(path).parent}; printf %s {shlex.quote(text)} >{path}")
