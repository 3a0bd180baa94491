"""`apufleet up` as a user runs it, in a home of the test's own."""

import json
import os
import re
import signal
import subprocess

from tests.support.fleet import run
from tests.support.programs import BIN, free_port
from tests.support.waiting import wait_for


class Home:
    """Its variables are set in this process, so that every program and client sees them."""

    def __init__(self, directory, monkeypatch):
        self.directory, self.started = directory, []
        self.state = directory / "state/apufleet"
        for kind in ("STATE", "CONFIG"):
            monkeypatch.setenv(f"XDG_{kind}_HOME", str(directory / kind.lower()))
        monkeypatch.setenv("XDG_RUNTIME_DIR", str(directory))
        monkeypatch.delenv("DBUS_SESSION_BUS_ADDRESS", raising=False)
        (self.state / "up").mkdir(parents=True, mode=0o700)
        # The usual ones may be someone else's.
        self.remember(ports=[free_port(), free_port()])

    @property
    def settings(self):
        return json.loads((self.state / "up/settings.json").read_text())

    def remember(self, **settings):
        path = self.state / "up/settings.json"
        path.write_text(json.dumps((self.settings if path.exists() else {}) | settings))

    def up(self, *arguments):
        """One that ends by itself."""
        return run("apufleet", "up", *arguments)

    def start(self, *arguments, **env):
        self.started.append(Up(self.directory / f"up-{len(self.started)}.log", arguments, env))
        return self.started[-1]

    def close(self):
        for up in self.started:
            up.stop()
            print(up.output)
        for log in self.state.glob("up/*.log"):
            print(f"--- {log.name}\n{log.read_text()}")


class Up:
    def __init__(self, log, arguments, env):
        self._log = log
        with log.open("wb") as output:
            self.process = subprocess.Popen(
                [BIN / "apufleet", "up", *map(str, arguments)],
                env={**os.environ, "COLUMNS": "200", **env},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )

    @property
    def output(self):
        return self._log.read_text()

    @property
    def link(self):
        return self.wait_for(r"only: (http://\S+)")[1]

    def wait_for(self, pattern):
        def printed():
            ended = self.process.poll() is not None
            match = re.search(pattern, self.output)
            assert match or not ended, self.output
            return match

        return wait_for(printed, pattern, timeout=120)

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        return self.process.wait(60)
