"""Incidents of the kernel log on their way to the collector, kept on disk until it has them."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import msgspec

from apufleet.state_dirs import write_atomically
from apufleet.v1.agent_pb2 import EventBatch
from apufleet.v1.event_pb2 import KernelEvent
from apufleet_agent.telemetry.incident_kinds import KINDS
from apufleet_agent.telemetry.incidents import Incident
from apufleet_agent.telemetry.kernel_log import KernelEvents, KernelLog

log = logging.getLogger(__name__)

_POLL_SECONDS = 1
# Beyond this many, the oldest are dropped. Each takes about 400 bytes.
MAX_WAITING = 1000


def as_messages(incidents: Iterable[Incident], boot_id: str) -> list[KernelEvent]:
    return [
        KernelEvent(
            kind=incident.kind,
            pci=incident.pci,
            message=incident.message,
            process=incident.process,
            pid=incident.pid,
            boot_id=boot_id,
            sequence=incident.sequence,
            seconds_since_boot=incident.seconds_since_boot,
        )
        for incident in incidents
    ]


def between(before: KernelEvents | None, after: KernelEvents | None) -> list[KernelEvent]:
    """The incidents that began, or went on, between two reads of the log."""
    if before is None or after is None:
        return []
    old = before.recent if before.boot_id == after.boot_id else ()
    known = {(incident.sequence, incident.last_sequence) for incident in old}
    fresh = (each for each in after.recent if (each.sequence, each.last_sequence) not in known)
    return as_messages(fresh, after.boot_id)


class Waiting(msgspec.Struct, frozen=True):
    incident: Incident
    boot_id: str
    # When it began, on CLOCK_BOOTTIME, and on the wall clock for after a reboot.
    boot_time: float
    wall_time: float


class _State(msgspec.Struct):
    waiting: list[Waiting] = []
    # The rest is about this boot.
    boot_id: str = ""
    # The last record that was part of an incident.
    cursor: int = -1
    # Incidents that further lines might have joined.
    ongoing: list[Incident] = []


class EventQueue:
    def __init__(self, kernel_log: KernelLog, path: Path, boot_id: str) -> None:
        self._log = kernel_log
        self._path = path
        self._boot_id = boot_id
        self._state = _load(path)
        # As an earlier run of the agent left it.
        self._inherited = msgspec.structs.replace(self._state)
        self._events: KernelEvents | None = None
        # By sequence number: the pid of each incident that has been dealt with.
        self._known: dict[int, int] = {}
        # The tails of incidents that an earlier run saw begin, by sequence number.
        self._tails: dict[int, Incident] = {}
        # On CLOCK_BOOTTIME: when the log was last found drained, and when it last had news.
        self._drained_at: float | None = None
        self._news_at = 0.0
        self._unsaved = self._failing = self._dropping = False

    @property
    def waiting(self) -> Sequence[Waiting]:
        """The incidents that the collector has not acknowledged, oldest first."""
        return tuple(self._state.waiting)

    async def run(self, wake: Callable[[], object]) -> None:
        try:
            while True:
                if self.poll():
                    wake()
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            self.poll()

    def poll(self) -> bool:
        """Return whether the log had news."""
        events, now, state = self._log.read(), _boot_time(), self._state
        news = False
        if events is not None and events is not self._events:
            news = True
            self._take(events, now)
        elif events is not None and state.ongoing:
            ongoing = [each for each in state.ongoing if now - self._news_at <= _gap(each)]
            self._unsaved |= ongoing != state.ongoing
            state.ongoing = ongoing
        if events is not None and not self._log.behind:
            self._drained_at = now
        if self._unsaved:
            self._save()
        return news

    def batch(self, waiting: Sequence[Waiting]) -> EventBatch:
        """Build a batch that gives ages, so that a wrong clock still yields the right times."""
        batch, boot_time, wall_time = EventBatch(), _boot_time(), time.time()
        for each in waiting:
            this_boot = each.boot_id == self._boot_id
            age = boot_time - each.boot_time if this_boot else wall_time - each.wall_time
            entry = batch.events.add(event=as_messages([each.incident], each.boot_id)[0])
            entry.age.FromMicroseconds(round(max(age, 0) * 1e6))
        return batch

    def forget(self, stored: Sequence[Waiting]) -> None:
        gone, self._dropping = set(stored), False
        self._state.waiting = [each for each in self._state.waiting if each not in gone]
        self._save()

    def _take(self, events: KernelEvents, now: float) -> None:
        state, log_time, wall_time = self._state, self._log.now(), time.time()
        before = msgspec.structs.astuple(state)
        if state.boot_id != events.boot_id:
            state.boot_id, state.cursor = events.boot_id, -1
            self._inherited, self._known, self._tails = _State(), {}, {}
        self._boot_id = events.boot_id
        waiting = {(each.boot_id, each.incident.sequence): each for each in state.waiting}
        for incident in events.recent:
            if self._is_news(incident, events):
                age = log_time - incident.seconds_since_boot
                if self._drained_at is not None:
                    # Better than the log's clock, which drifts and leaves out suspends.
                    age = min(age, now - self._drained_at)
                key = (events.boot_id, incident.sequence)
                first = waiting.get(key) or Waiting(incident, key[0], now - age, wall_time - age)
                waiting[key] = msgspec.structs.replace(first, incident=incident)
        if len(waiting) > MAX_WAITING and not self._dropping:
            self._dropping = True
            log.warning("over %d kernel events await the collector; dropping old ones", MAX_WAITING)
        state.waiting = list(waiting.values())[-MAX_WAITING:]
        state.cursor = max([state.cursor, *(each.last_sequence for each in events.recent)])
        newest = max((each.last_seconds for each in events.recent), default=0)
        state.ongoing = [each for each in events.recent if newest - each.last_seconds < _gap(each)]
        self._known = {each.sequence: each.pid for each in events.recent}
        self._events, self._news_at = events, now
        self._unsaved |= msgspec.structs.astuple(state) != before

    def _is_news(self, incident: Incident, events: KernelEvents) -> bool:
        """Whether an incident is new, or has been given a culprit since it was sent."""
        if incident.sequence in self._known:
            is_tail = incident.sequence in self._tails
            return incident.pid != self._known[incident.sequence] and not is_tail
        for earlier in self._inherited.ongoing:
            if earlier.sequence == incident.sequence:
                return incident.pid != earlier.pid
            if earlier not in self._tails.values() and _is_tail(incident, earlier, events):
                self._tails[incident.sequence] = earlier
                return False
        return incident.sequence > self._inherited.cursor

    def _save(self) -> None:
        try:
            write_atomically(self._path, msgspec.json.encode(self._state))
        except OSError as error:
            if not self._failing:
                log.error("cannot write %s: %s; events wait in memory", self._path, error.strerror)
            self._unsaved = self._failing = True
        else:
            self._unsaved = self._failing = False


def _is_tail(incident: Incident, earlier: Incident, events: KernelEvents) -> bool:
    """Whether the log has lost the start of `earlier`, and opens in the middle of its like."""
    first_sequence, first_seconds = events.origin
    return (
        earlier.sequence < first_sequence
        and incident.seconds_since_boot - first_seconds <= _gap(earlier)
        and (incident.kind, incident.pci) == (earlier.kind, earlier.pci)
        and incident.subject == earlier.subject
        and (incident.pid == earlier.pid or 0 in (incident.pid, earlier.pid))
    )


def _gap(incident: Incident) -> float:
    # A newer agent may have left a kind that this one does not know.
    return KINDS[incident.kind].gap if incident.kind in KINDS else 0


def _boot_time() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def _load(path: Path) -> _State:
    try:
        return msgspec.json.decode(path.read_bytes(), type=_State)
    except FileNotFoundError:
        return _State()
    except (OSError, ValueError, msgspec.DecodeError) as error:
        log.error("cannot read %s (%s); this boot's events will be sent again", path, error)
        return _State()
