"""Runs a daemon with short timeouts, and with clocks that a test can move.

As a Daemon's `wrapper`: `hurried.wrapper(directory)`. The clocks follow files in that directory.
"""

import contextlib
import runpy
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

# Seconds, in which every timeout below has run out. So has the stall limit of a job with this one.
LONGEST, JOB_TIMEOUT = 6, 4
_KEEPALIVE = {
    "grpc.keepalive_time_ms": 2000,
    "grpc.keepalive_timeout_ms": 2000,
    "grpc.http2.ping_timeout_ms": 2000,
    "grpc.http2.min_ping_interval_without_data_ms": 500,
}


def wrapper(directory):
    directory.mkdir(parents=True, exist_ok=True)
    return [sys.executable, "-P", __file__, directory]


def set_clock(directory, seconds_ahead):
    _write(directory / "ahead", seconds_ahead)


def add_suspend(directory, seconds):
    _write(directory / "suspended", _read(directory / "suspended") + seconds)


def _write(path, number):
    (fresh := path.with_suffix(".new")).write_text(str(number))
    fresh.rename(path)


def _read(path):
    with contextlib.suppress(FileNotFoundError):
        return float(path.read_text())
    return 0


def _set(module, **values):
    for name, value in values.items():
        assert hasattr(module, name), name
        setattr(module, name, value)


def _hurry_collector():
    from apufleet.specs import START_ALLOWANCE
    from apufleet_collector import server
    from apufleet_collector.db import database
    from apufleet_collector.dispatch import offers
    from apufleet_collector.hosts import inventory, rivals
    from apufleet_collector.maintenance import database_watch
    from apufleet_collector.rpc.agents import reconciler, stream

    _set(server, _OPTIONS=tuple((dict(server._OPTIONS) | _KEEPALIVE).items()), _STOP_LIMIT=5)
    _set(database, _TIMEOUT=1)
    _set(database_watch, _PERIOD=0.5, _RETRY=0.25, _PATIENCE=2)
    # A worker keeps its time to start, but an attempt at one check is overdue after 5 s.
    _set(offers, GRACE=timedelta(seconds=5 - 2 * (JOB_TIMEOUT + 2 * START_ALLOWANCE)))
    _set(inventory, STALE_AFTER=timedelta(seconds=4))
    _set(rivals, _KEPT_FOR=timedelta(seconds=4), _FORGOTTEN=timedelta(seconds=8))
    _set(reconciler, _HEARTBEAT_CHECK=0.7, _AUDIT=0.5)
    _set(stream, HEARTBEAT=1)


def _hurry_agent(directory):
    from apufleet_agent.daemon import stream
    from apufleet_agent.reports import spool

    options = tuple((dict(stream._CHANNEL_OPTIONS) | _KEEPALIVE).items())
    _set(stream, _CHANNEL_OPTIONS=options, _WELCOME_SECONDS=3, _STABLE_SECONDS=1)
    _set(stream, _FIRST_RETRY=0.1, _LONGEST_RETRY=1)
    _set(spool, _REST_SECONDS=3)
    real = time.clock_gettime

    def clock_gettime(clock):
        return real(clock) + (_read(directory / "suspended") if clock == time.CLOCK_BOOTTIME else 0)

    time.clock_gettime = clock_gettime


def _follow_clock(directory):
    import time_machine

    traveller, ahead = time_machine.travel(time.time()).start(), 0

    def step():
        nonlocal ahead
        if (wanted := _read(directory / "ahead")) != ahead:
            traveller.shift(wanted - ahead)
            ahead = wanted

    def follow():
        while True:
            time.sleep(0.05)
            step()

    step()
    threading.Thread(target=follow, daemon=True).start()


if __name__ == "__main__":
    home, sys.argv = Path(sys.argv[1]), sys.argv[2:]
    _follow_clock(home)
    _hurry_agent(home) if sys.argv[0].endswith("agent") else _hurry_collector()
    runpy.run_path(sys.argv[0], run_name="__main__")
