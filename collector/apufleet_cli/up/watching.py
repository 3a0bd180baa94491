"""The life of `apufleet up`: one at a time for a user, and its daemons kept running."""

import contextlib
import os
import time
from collections.abc import Iterator, Sequence

from apufleet import systemd, up_files
from apufleet.errors import Unavailable
from apufleet.printing.terminal import print_line, print_text
from apufleet.state_dirs import InUse, exclusive
from apufleet_cli.up import box
from apufleet_cli.up.printing import Follower, print_overview
from apufleet_cli.up.settings import Settings

# For another `up` to become ready, or for the daemons of one that was killed to end.
_WAIT_SECONDS = 120
_LOOK_SECONDS = 1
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


def watch(settings: Settings, advice: Sequence[str], lock: int) -> None:
    """Run until interrupted. If a daemon dies, both start again."""
    deaths: list[float] = []
    page = ""
    while True:
        with box.started(settings, lock) as started:
            follower = Follower(started.client, started.first_tests)
            running = up_files.Running(os.getpid(), str(started.client.address), started.page)
            with up_files.announced(running):
                systemd.notify("READY=1")
                if page != started.page:
                    page = started.page
                    _greet(started, settings, advice, follower)
                death = _follow(started, follower)
        now = time.monotonic()
        deaths = [at for at in (*deaths, now) if now - at < _DEATHS_SECONDS]
        if len(deaths) >= _DEATHS:
            raise death
        for line in f"Starting again, since {death}".splitlines():
            print_line(line, err=True)


def _greet(started: box.Box, settings: Settings, advice: Sequence[str], follower: Follower) -> None:
    print_overview(started.client, settings, started.page, advice)
    if "NOTIFY_SOCKET" not in os.environ:
        print_text("Ctrl-C stops it, and `apufleet up --install` makes it a service.")
    print_line()
    if started.first_tests:
        print_text("A first, short test is running now.")
    else:
        follower.print_status()


def _follow(started: box.Box, follower: Follower) -> Unavailable:
    """Return how a daemon died."""
    while True:
        time.sleep(_LOOK_SECONDS)
        try:
            for daemon in started.daemons:
                daemon.require_running()
        except Unavailable as death:
            return death
        with contextlib.suppress(Unavailable):
            follower.catch_up()
