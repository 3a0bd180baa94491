import errno
import time

import pytest

from apufleet_agent.reports import kernel_events
from apufleet_agent.telemetry.kernel_log import KernelLog
from tests.support.kernel_logs import RESET, SMU, LogFile, culprit, fault


class Host(LogFile):
    log = None

    def restart(self):
        if self.log:
            self.log.close()
        self.log = KernelLog(self.root)
        boot_id = (self.root / "proc/sys/kernel/random/boot_id").read_text()
        self.queue = kernel_events.EventQueue(self.log, self.root / "events.json", boot_id)
        self.queue.poll()

    def deliver(self):
        self.queue.poll()
        waiting = self.queue.waiting
        self.batch = self.queue.batch(waiting).events
        self.queue.forget(waiting)
        return [(each.event.kind, each.event.sequence) for each in self.batch]


@pytest.fixture
def host(tmp_path):
    host = Host(tmp_path)
    host.restart()
    yield host
    host.log.close()


def test_events_wait_through_restarts_and_reboots_until_they_are_stored(host):
    host.add(1, RESET)
    host.queue.poll()
    host.restart()
    host.boot("second-boot")
    host.add(1, SMU)
    host.restart()
    assert host.deliver() == [("reset", 0), ("smu", 0)]
    assert [each.event.boot_id for each in host.batch] == ["first-boot", "second-boot"]
    host.restart()
    assert host.deliver() == []


@pytest.mark.parametrize("while_down", [0, 50])
def test_the_tail_of_a_storm_is_not_a_second_event(host, while_down):
    for number in range(20):
        host.add(5 * number, SMU)
    assert host.deliver() == [("smu", 0)]
    for number in range(20, 20 + while_down):
        host.add(5 * number, SMU)
    for kept in (5, 3):
        host.wrap(kept)
        host.restart()
        assert host.deliver() == []
    host.add(1000, SMU)
    assert host.deliver() == [("smu", 20 + while_down)]


def test_a_second_storm_after_a_wrap_is_an_event(host):
    host.add(0, SMU)
    assert host.deliver() == [("smu", 0)]
    host.add(100, "usb 1-1: new device")
    host.add(200, SMU)
    host.wrap(2)
    host.restart()
    assert host.deliver() == [("smu", 2)]


def test_a_culprit_that_comes_while_its_event_is_in_flight_is_sent_too(host):
    host.add(1, fault())
    host.queue.poll()
    in_flight = host.queue.waiting
    host.add(1, culprit("python", 9))
    host.queue.poll()
    host.queue.forget(in_flight)
    assert host.deliver() == [("page_fault", 0)]
    assert host.batch[0].event.process == "python"


def test_ages_come_from_the_uptime_and_ignore_the_wall_clock(host, monkeypatch):
    (host.root / "proc/uptime").write_text("90000.00 1.00\n")
    host.add(10000, RESET)
    host.restart()
    host.add(20000, RESET)
    host.queue.poll()
    monkeypatch.setattr(time, "time", lambda: 0.0)
    host.deliver()
    old, live = (each.age.seconds for each in host.batch)
    assert (old // 1000, live // 1000) == (80, 0)


def test_the_queue_is_bounded(host, caplog):
    host.add(1, *[RESET] * kernel_events.MAX_WAITING)
    host.queue.poll()
    host.add(2, RESET)
    assert host.deliver() == [("reset", n + 1) for n in range(kernel_events.MAX_WAITING)]
    assert "dropping" in caplog.text


def test_a_damaged_or_unwritable_file_loses_nothing_of_this_boot(host, caplog, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    host.add(1, RESET)
    (host.root / "events.json").write_bytes(b'{"waiting": [\xff')
    monkeypatch.setattr("os.fsync", full)
    host.restart()
    assert host.deliver() == [("reset", 0)]
    assert (caplog.text.count("cannot read"), caplog.text.count("cannot write")) == (1, 1)
    assert not list(host.root.glob(".*.new"))


def test_a_run_gets_what_began_or_went_on_during_it(host):
    host.add(1, RESET, SMU)
    before = host.log.read()
    host.add(2, SMU, fault())
    assert [each.kind for each in kernel_events.between(before, host.log.read())] == [
        "smu",
        "page_fault",
    ]
    assert kernel_events.between(None, host.log.read()) == []
