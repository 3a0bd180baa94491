"""The fleet of a chaos run: its processes, and the proxies and disks that can hurt them."""

import contextlib
import json
import os
import signal
import threading
import time
from pathlib import Path

from tests.chaos import diary_check
from tests.chaos.disks import Disk
from tests.chaos.evidence import Evidence, nonces_in
from tests.chaos.proxy import Proxy
from tests.support import hurried
from tests.support.databases import Postgres
from tests.support.fleet import Agent, Collector
from tests.support.light_runtime import write_config
from tests.support.processes import is_running
from tests.support.waiting import wait_for

_START_SECONDS = 90


class Service:
    """A daemon, and what an init system would do for it."""

    def __init__(self, daemon, evidence):
        self.daemon = daemon
        self.home, self.name = daemon.state_dir.parent, daemon.state_dir.parent.name
        daemon.wrapper = hurried.wrapper(self.home)
        self.evidence = evidence
        # Held by whoever is stopping or starting it.
        self.lock = threading.Lock()

    def start(self):
        """A start may fail, with a message, while the disk is full or the database is away."""
        give_up = time.monotonic() + _START_SECONDS
        while True:
            try:
                return self.daemon.start()
            except AssertionError:
                if self.daemon.process.poll() is None or time.monotonic() > give_up:
                    raise

    def kill(self):
        if (status := self.daemon.process.poll()) is not None:
            self.evidence.mishaps.append(f"{self.name} exited by itself, with {status}")
        self.daemon.kill()

    def terminate(self):
        if (status := self.daemon.stop()) != 0:
            self.evidence.mishaps.append(f"{self.name} answered SIGTERM with status {status}")


class Host(Service):
    def __init__(self, directory, collectors, token, evidence):
        self.proxies = [Proxy(each.daemon.address) for each in collectors]
        self.link_lock = threading.Lock()
        self.disk = Disk(directory / "state", 2)
        source = Path(diary_check.__file__).read_text()
        config = write_config(directory, source, CHAOS_HOST=directory)
        (directory / "root/proc").mkdir(parents=True)
        (directory / "root/proc/stat").write_text("cpu  1 0 0 1000 0 0 0 0 0 0\n")
        (directory / "diary").touch()
        arguments = ["--name", directory.name, "--config", config, "--root", directory / "root"]
        arguments += ["--collector", ",".join(each.address for each in self.proxies)]
        # The run keeps every core busy, and would starve its own workers.
        env = {"APUFLEET_WORKER_PRIORITY": "usual"}
        super().__init__(Agent(directory, [*arguments, "--token", token], env), evidence)

    def diary(self):
        lines = (self.home / "diary").read_text().split("\n")[:-1]
        return list(map(json.loads, lines))

    @property
    def diary_size(self):
        return (self.home / "diary").stat().st_size

    def journals(self):
        return sorted((self.daemon.state_dir / "spool").glob("*.jsonl"))

    def clear_refused(self):
        """After a restore, reports on attempts that the backup lacks are refused and kept."""
        for path in (self.daemon.state_dir / "spool").glob("*.refused"):
            if not self.evidence.restores:
                self.evidence.mishaps.append(f"{self.name} had {path.name}")
            self.evidence.destroyed |= nonces_in(path.read_bytes())
            path.unlink()

    def workers(self):
        """Pids, by the variable that only this host's runtime sets."""
        mark, found = f"CHAOS_HOST={self.home}".encode(), []
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with contextlib.suppress(OSError):
                if mark in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"):
                    found.append(pid)
        return found

    def expect_gone(self, pids, when):
        try:
            wait_for(lambda: not any(map(is_running, pids)), timeout=20)
        except AssertionError:
            self.evidence.orphans.append(f"{self.name} has workers {pids} {when}")


class Rig:
    def __init__(self, directory, engine):
        self.directory = directory
        self.engine = engine
        self.evidence = Evidence()
        self.collectors, self.hosts = [], []
        self.postgres = None
        self.store_lock, self.clock_lock = threading.Lock(), threading.Lock()
        self._undo = contextlib.ExitStack()

    def start(self, hosts):
        arguments = self._start_store()
        for name in ("collector-a", "collector-b")[: 2 if self.postgres else 1]:
            self.collectors.append(
                Service(Collector(self.directory / name, arguments), self.evidence)
            )
            daemon = self.collectors[-1].daemon
            daemon.secure = True
            daemon.token_file = self.collectors[0].daemon.state_dir / "admin.token"
            self._undo.callback(_end, daemon)
            daemon.start()
        token = self.collectors[0].daemon.token()
        for number in range(hosts):
            host = Host(self.directory / f"host-{number}", self.collectors, token, self.evidence)
            self.hosts.append(host)
            self._undo.callback(_dismantle, host)
            host.daemon.launch()
        for host in self.hosts:
            host.daemon.wait_for_log("connected to")

    def close(self):
        self._undo.close()

    def _start_store(self):
        if self.engine == "sqlite":
            self.store_disk = Disk(self.directory / "collector-a/state", 64)
            self._undo.callback(self.store_disk.remove)
            self.url = f"sqlite:///{self.directory}/collector-a/state/collector.db"
            return []
        self.postgres = server = Postgres()
        self._undo.callback(server.remove)
        self.store_disk = Disk(server.directory, 384)
        self._undo.callback(self.store_disk.remove)
        self._undo.callback(server.stop)
        server.create()
        server.start()
        self.url = server.new_database()
        return ["--db", self.url]


def _end(daemon):
    if daemon.process:
        daemon.kill()


def _dismantle(host):
    _end(host.daemon)
    for pid in host.workers():
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    for proxy in host.proxies:
        proxy.close()
    host.disk.remove()
