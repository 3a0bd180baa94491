"""The life of `apufleet up`: one at a time for a user, and its daemons kept running."""

import contextlib
import os
import time
from collections.abc import Iterator

from apufleet import systemd, up_files
from apufleet.errors import ApufleetError, Unavailable
from apufleet.printing.terminal import print_line, print_text
from apufleet.state_dirs import InUse, exclusive
from apufleet_cli.up import box
from apufleet_cli.up.preparation import Prepared
from apufleet_cli.up.printing import Follower, print_overview

# For another `up` to become ready, or for the daemons of one that was killed to end.
_WAIT_SECONDS = 120
_LOOK_SECONDS = 1
# Asking the collector for news takes CPU time, on a machine whose speed is being measured.
_ASK_SECONDS = 10
# Daemons that die this often in this many seconds will not mend by being restarted.
_DEATHS, _DEATHS_SECONDS = 3, 600


@contextlib.contextmanager
def turn() -> Iterator[int | up_files.Running]:
    """Yield the descriptor of this user's lock, or else the `up` that holds it."""
    give_up = time.monotonic() + _WAIT_SECONDS
    with contextlib.ExitStack() as stack:
        while not (running := up_files.running()):
            with contextlib.suppress(InUse):
                lock = stack.enter_context(exclusive(up_files.directory() / "up.lock", "up"))
                break
            if time.monotonic() > give_up:
                raise Unavailable(
                    "another `apufleet up` is neither ready nor gone; "
                    f"its logs are in {up_files.directory()}"
                )
            time.sleep(0.1)
        yield running or lock


def watch(prepared: Prepared, lock: int) -> None:
    """Run until interrupted. If a daemon dies, both start again."""
    deaths: list[float] = []
    page = ""
    while True:
        with box.started(prepared.settings, lock, test_now=prepared.may_test_now) as started:
            follower = Follower(started.client, started.first_tests)
            running = up_files.Running(os.getpid(), str(started.client.address), started.page)
            with up_files.announced(running):
                systemd.notify("READY=1")
                if page != started.page:
                    # If the collector has died already, that shows next.
                    with contextlib.suppress(Unavailable):
                        _greet(started, prepared, follower)
                        page = started.page
                death = _follow(started, follower)
        now = time.monotonic()
        deaths = [at for at in (*deaths, now) if now - at < _DEATHS_SECONDS]
        if len(deaths) >= _DEATHS:
            raise death
        for line in f"Starting again, since {death}".splitlines():
            print_line(line, err=True)


def _greet(started: box.Box, prepared: Prepared, follower: Follower) -> None:
    print_overview(started.client, prepared.settings, started.page, prepared.advice)
    if "NOTIFY_SOCKET" not in os.environ:
        print_text("Ctrl-C stops it, and `apufleet up --install` makes it a service.")
    print_line()
    follower.print_start()


def _follow(started: box.Box, follower: Follower) -> Unavailable:
    """Return how a daemon died."""
    asked = time.monotonic()
    while True:
        time.sleep(_LOOK_SECONDS)
        try:
            for daemon in started.daemons:
                daemon.require_running()
        except Unavailable as death:
            return death
        if follower.is_awaited or time.monotonic() - asked >= _ASK_SECONDS:
            asked = time.monotonic()
            with contextlib.suppress(ApufleetError):
                follower.catch_up()
