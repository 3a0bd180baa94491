"""Each fault: it strikes, lasts a while and is put right. False: it found no target."""

import contextlib
import json
import os
import random
import signal
import time

from tests.chaos import disks, restores
from tests.chaos.evidence import nonces_in
from tests.support import hurried
from tests.support.processes import stat, stopped

_YEAR = 365 * 86400


def within(seconds, condition):
    deadline = time.monotonic() + seconds
    while not (value := condition()) and time.monotonic() < deadline:
        time.sleep(0.03)
    return value


class Chance(random.Random):
    """One fault's dice."""

    # Whether it is to be held past every timeout, and whether it has been.
    is_long = was_long = False


def _last(chance):
    """Return the seconds for which the fault was held."""
    chance.was_long |= chance.is_long
    seconds = hurried.LONGEST + chance.uniform(0, 2) if chance.is_long else _moment(chance)
    time.sleep(seconds)
    return seconds


def _moment(chance):
    # Mostly below every timeout, and sometimes among them.
    return chance.uniform(0.02, 0.8) if chance.random() < 0.8 else chance.uniform(0.8, 4)


def _restart(service, chance):
    """Sometimes it is killed once more, part of the way through its start."""
    if chance.random() < 0.2:
        service.daemon.launch()
        time.sleep(chance.uniform(0.02, 0.8))
        service.daemon.kill()
    service.start()


@contextlib.contextmanager
def _agent_down(host, chance, how=signal.SIGKILL):
    with host.lock:
        host.kill() if how == signal.SIGKILL else host.terminate()
        left = host.workers()
        # One that was stopped before it ran any of its own code is for the next agent to kill.
        awake = [pid for pid in left if (stat(pid) or "Z")[0] != "T" or _has_run(host, pid)]
        host.expect_gone(awake, "after its agent's death")
        yield
        _restart(host, chance)
        host.expect_gone(left, "after its agent's restart")


def _has_run(host, pid):
    children = {int(fields[1]) for each in host.workers() if (fields := stat(each))}
    return pid in children or any(entry["pid"] == pid for entry in host.diary()[-50:])


def _note_destroyed(host, nonces):
    """Of these, the ones that the spool does not have."""
    lines = [line for path in host.journals() for line in path.read_bytes().split(b"\n")]
    host.evidence.destroyed |= set(nonces) - nonces_in(b"".join(filter(_is_whole, lines)))


def _is_whole(line):
    try:
        return bool(json.loads(line.decode()))
    except ValueError:
        return False


def kill_collector(rig, chance):
    with (service := chance.choice(rig.collectors)).lock:
        service.kill()
        _last(chance)
        _restart(service, chance)


def terminate_collector(rig, chance):
    with (service := chance.choice(rig.collectors)).lock:
        service.terminate()
        service.start()


def stop_collector(rig, chance):
    with (service := chance.choice(rig.collectors)).lock, stopped(service.daemon.process.pid):
        _last(chance)


def kill_agent(rig, chance):
    with _agent_down(chance.choice(rig.hosts), chance):
        _last(chance)


def terminate_agent(rig, chance):
    with _agent_down(chance.choice(rig.hosts), chance, signal.SIGTERM):
        pass


def stop_agent(rig, chance):
    with (host := chance.choice(rig.hosts)).lock, stopped(host.daemon.process.pid):
        _last(chance)


def stop_agent_and_worker(rig, chance):
    """As in a paused container."""
    host = chance.choice(rig.hosts)
    with host.lock, stopped(host.daemon.process.pid), stopped(*host.workers()):
        _last(chance)


def suspend_host(rig, chance):
    host = chance.choice(rig.hosts)
    with host.lock, stopped(host.daemon.process.pid), stopped(*host.workers()):
        with _black_hole(host):
            seconds = _last(chance)
        hurried.add_suspend(host.home, seconds + 2)


def _step_clock(rig, service, chance):
    with rig.clock_lock:
        hurried.set_clock(service.home, chance.choice([-1, 1]) * chance.choice([5, 3600, _YEAR]))
        _last(chance)
        hurried.set_clock(service.home, 0)


def step_agent_clock(rig, chance):
    _step_clock(rig, chance.choice(rig.hosts), chance)


def step_collector_clock(rig, chance):
    _step_clock(rig, chance.choice(rig.collectors), chance)


def _a_worker(rig, chance):
    """Either process of a worker, at any moment from its exec."""
    hosts = chance.sample(rig.hosts, len(rig.hosts))
    found = within(5, lambda: [(host, pids) for host in hosts if (pids := host.workers())])
    if not found:
        raise ProcessLookupError
    return found[0][0], chance.choice(found[0][1])


def kill_worker(rig, chance):
    os.kill(_a_worker(rig, chance)[1], signal.SIGKILL)


def stop_worker(rig, chance):
    with stopped(_a_worker(rig, chance)[1]):
        _last(chance)


def stop_worker_and_kill_agent(rig, chance):
    host, pid = _a_worker(rig, chance)
    with stopped(pid), _agent_down(host, chance):
        pass


def cut_connection(rig, chance):
    with (host := chance.choice(rig.hosts)).link_lock:
        for proxy in host.proxies:
            proxy.cut()


@contextlib.contextmanager
def _black_hole(host):
    with host.link_lock:
        for proxy in host.proxies:
            proxy.black_hole()
        yield
        for proxy in host.proxies:
            proxy.cut()


def black_hole_connection(rig, chance):
    with _black_hole(chance.choice(rig.hosts)):
        _last(chance)


def restart_postgresql(rig, chance):
    with rig.store_lock:
        # The second is PostgreSQL's immediate shutdown, after which it recovers as from a crash.
        rig.postgres.stop(chance.choice([signal.SIGINT, signal.SIGQUIT]))
        _last(chance)
        rig.postgres.start()


def freeze_postgresql(rig, chance):
    with rig.store_lock, rig.postgres.frozen():
        _last(chance)


def restore_backup(rig, chance):
    with rig.store_lock, restores.backup(rig.url) as backup, contextlib.ExitStack() as stack:
        _last(chance)
        rig.evidence.restores += 1
        if not rig.postgres or chance.random() < 0.5:
            for service in rig.collectors:
                stack.enter_context(service.lock)
                service.kill()
                stack.callback(service.start)
        restores.replace(rig, backup)


def make_database_read_only(rig, chance):
    service = rig.collectors[0]
    with rig.store_lock:
        if rig.postgres:
            with rig.postgres.read_only():
                _last(chance)
        else:
            with service.lock, rig.store_disk.no_writes(service.daemon.process.pid):
                _last(chance)


def fill_database_disk(rig, chance):
    mounted = disks.method() == "tmpfs"
    if rig.postgres and not mounted:
        return False
    # A limit holds for one process and for its log too, so that process must not be starting.
    with rig.store_lock, contextlib.nullcontext() if mounted else rig.collectors[0].lock:
        rig.store_disk.fill(rig.collectors[0].daemon.process.pid)
        _last(chance)
        rig.store_disk.free()
        # It panics if it cannot write its log of changes, and may not come back by itself.
        if rig.postgres:
            rig.postgres.revive()
    return None


def fill_agent_disk(rig, chance):
    with (host := chance.choice(rig.hosts)).lock:
        before = len(host.diary())
        host.disk.fill(host.daemon.process.pid)
        _last(chance)
        if and_kill := chance.random() < 0.3:
            host.kill()
            host.expect_gone(host.workers(), "after its agent's death")
        host.disk.free()
        # Until the agent has caught up, its memory has the only copy of these.
        at_risk = [entry.get("nonce") for entry in host.diary()[max(before - 1, 0) :]]
        if and_kill:
            _note_destroyed(host, at_risk)
            host.start()
        else:
            _catch_up(host)


def make_agent_disk_read_only(rig, chance):
    with (host := chance.choice(rig.hosts)).lock:
        with host.disk.read_only(host.daemon.process.pid):
            _last(chance)
        _catch_up(host)


def _catch_up(host):
    """Give an agent time to write what only its memory has."""
    size = host.diary_size
    within(5, lambda: host.diary_size > size or not host.journals())


def tear_spool_file(rig, chance):
    """Cut short, or with a run of zeros, as a power cut leaves a file on some file systems."""
    host = chance.choice(rig.hosts)
    size = host.diary_size
    within(5, lambda: host.diary_size > size)
    time.sleep(chance.uniform(0, 0.2))
    with _agent_down(host, chance):
        if not (journals := host.journals()):
            return False
        content = (path := chance.choice(journals)).read_bytes()
        at, hole = chance.randrange(len(content) + 1), chance.choice([0, 1, 100, 512])
        path.write_bytes(content[:at] + (bytes(hole) + content[at + hole :] if hole else b""))
        _note_destroyed(host, nonces_in(content))
    return None


# How often each comes, beside the others.
WEIGHTS = {
    kill_collector: 2,
    terminate_collector: 1,
    stop_collector: 4,
    kill_agent: 3,
    terminate_agent: 1,
    stop_agent: 4,
    kill_worker: 6,
    stop_worker: 4,
    stop_worker_and_kill_agent: 1,
    cut_connection: 6,
    black_hole_connection: 5,
    restart_postgresql: 2,
    fill_database_disk: 3,
    fill_agent_disk: 3,
    tear_spool_file: 2,
    stop_agent_and_worker: 3,
    suspend_host: 3,
    step_agent_clock: 2,
    step_collector_clock: 3,
    freeze_postgresql: 2,
    restore_backup: 2,
    make_database_read_only: 2,
    make_agent_disk_read_only: 3,
}
NEED_POSTGRESQL = (restart_postgresql, freeze_postgresql)
