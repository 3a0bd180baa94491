"""The GPU driver's log lines, grouped into incidents by the log's own timestamps."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from apufleet_agent.telemetry import incident_kinds
from apufleet_agent.telemetry.incident_kinds import CONSEQUENCES, KINDS, OTHER
from apufleet_agent.telemetry.kmsg import ERROR, PCI, Record

MAX_RECENT = 1000
_MAX_OPEN = 256
_MAX_ADDRESSES = 64
_MAX_MESSAGE = 300
# Seconds between lines that the driver prints together.
_TOGETHER = 2
# One operation can meet two timeouts.
_GOING_ON = 3
# For this many seconds after a line of an incident, lines with no address are about its GPU.
_IN_PROGRESS = 15
# Seconds after boot, and after the driver starts or resumes, in which its other errors are noise.
_STARTING = 30

_PREFIX = re.compile(
    rf"(?:(?P<own>amdgpu (?P<pci>{PCI}): |amdgpu: |(?:kfd |amd)?kfd: "
    r"|\[drm:[\w.]+ \[amdgpu\]\] )"
    # Other drivers have these too.
    r"|\[drm\] |\[drm:[\w.]+(?: \[(?:gpu_sched|amd_sched)\])?\] )"
    r"(?:amdgpu: |\[drm[^*]{0,100}?\] |\*ERROR\* |ERROR: |\[powerplay\] |\s){0,8}"
)
_MATCHERS = {name: re.compile(kind.pattern) for name, kind in KINDS.items() if kind.pattern}
_UNPREFIXED = {name: re.compile(kind.unprefixed) for name, kind in KINDS.items() if kind.unprefixed}
_ENDERS = {re.compile(pattern): kinds for pattern, kinds in incident_kinds.ENDINGS.items()}
# A name has at most 15 bytes, each of which may be spelt out in four characters.
_PROCESS = r"(?s:(.{0,60}?)) pid ([0-9]{1,9}) thread "
_CULPRIT_LINE = re.compile(
    rf"(?:Process information: process|Process|(?:in|for) process) {_PROCESS}"
)
_CULPRIT_INSIDE = re.compile(rf", for process {_PROCESS}")


@dataclass(frozen=True, slots=True)
class Incident:
    kind: str
    # Empty if the log does not say which GPU.
    pci: str
    # These three fields describe its first line.
    message: str
    sequence: int
    seconds_since_boot: float
    # These two describe its latest line so far.
    last_sequence: int
    last_seconds: float
    # Empty and 0 unless the log names a culprit.
    process: str = ""
    pid: int = 0
    subject: str = ""
    # How often the trouble has come. Lines that are printed together count once.
    times: int = 1
    # Seconds from its first line to the latest that counted.
    counted_after: float = 0
    # Whether the driver began to reset the ring, and has not said that this failed.
    ring_reset: bool = False
    # Whether the driver has said that it may not recover.
    unrecoverable: bool = False

    @property
    def is_passing(self) -> bool:
        """Whether the GPU often gets over this without a word."""
        if self.kind == "ring_test":
            named = not self.message.startswith("ib ring test")
            return named and not re.search(incident_kinds.MAIN_RING, self.message)
        # Some kernels log nothing when a ring's reset works.
        if self.kind == "ring_timeout":
            return self.ring_reset and self.times == 1
        goes_on = self.unrecoverable or self.times >= _GOING_ON
        return self.kind in ("mes", "queue_preemption") and not goes_on


def is_gpu_record(record: Record) -> bool:
    text = record.text
    return bool(_PREFIX.match(text)) or any(each.match(text) for each in _UNPREFIXED.values())


class Grouper:
    """Groups records, given in order, into incidents, however they are divided among reads."""

    def __init__(self) -> None:
        self.counts: Counter[tuple[str, str]] = Counter()
        # By serial number, oldest first.
        self.recent: dict[int, Incident] = {}
        # By (pci, kind): the sequence number of the latest line that ended such trouble.
        self.recoveries: dict[tuple[str, str], int] = {}
        self._serial = 0
        # By (pci, kind, subject): the serial number of an incident that further lines may join.
        self._open: dict[tuple[str, str, str], int] = {}
        # By pci: the line that a culprit would belong to, and the incident that it is part of.
        self._unblamed: dict[str, tuple[Incident, int]] = {}
        self._addresses: set[str] = set()
        # The latest line of a known kind.
        self._latest: Incident | None = None
        self._started = 0.0
        # The addresses of the GPUs that the driver has brought up.
        self._driven: set[str] = set()

    def add(self, record: Record) -> None:
        if not (prefix := _PREFIX.match(record.text)):
            self._recognise(_UNPREFIXED, record, record.text, None)
            return
        text, stated = record.text[prefix.end() :], prefix["pci"]
        if culprit := _CULPRIT_LINE.match(text):
            self._blame(self._address(stated, record), record, culprit)
            return
        known = self._recognise(_MATCHERS, record, text, stated)
        for ender, kinds in _ENDERS.items():
            if ended := ender.match(text):
                driven = ended.groupdict().get("driven")
                known, pci = True, self._address(driven or stated, record)
                self._end(pci, kinds, record)
                self._driven |= {pci} if driven else set()
        # A second GPU that cannot start says nothing against one that works.
        for pci, kind, _ in list(self._open) if self._driven else ():
            if kind == "init_failed" and self._driven - {pci}:
                self.recoveries[pci, kind] = record.sequence
        if re.match(incident_kinds.STARTING, text):
            self._started = record.seconds
        elif not known and prefix["own"] and self._is_other_error(record, text):
            self._note(_line(OTHER, self._address(stated, record), record, text))

    def _end(self, pci: str, kinds: Collection[str], record: Record) -> None:
        self.recoveries |= {(pci, kind): record.sequence for kind in kinds}
        for key in [key for key in self._open if key[0] in ("", pci) and key[1] in kinds]:
            del self._open[key]

    def _recognise(
        self, matchers: Mapping[str, re.Pattern[str]], record: Record, text: str, stated: str | None
    ) -> bool:
        """Note a line if it is of one of these kinds, and return whether it is."""
        found = ((kind, matcher.match(text)) for kind, matcher in matchers.items())
        kind, match = next(((kind, match) for kind, match in found if match), ("", None))
        if not match:
            return False
        if kind == "display" and re.search("DMC?UB", text) and self._is_starting(record):
            # The display's firmware often complains as it starts.
            return True
        pci, said = self._address(stated, record), match.groupdict()
        line = replace(
            _line(kind, pci, record, text),
            subject=(said.get("subject") or "")[:_MAX_MESSAGE],
            process=said.get("process") or "",
            pid=int(said.get("pid") or 0),
            unrecoverable=bool(re.match(incident_kinds.UNRECOVERABLE, text)),
        )
        if kind in CONSEQUENCES and self._joined(caused := replace(line, kind=CONSEQUENCES[kind])):
            line = caused
        self._note(line)
        if culprit := _CULPRIT_INSIDE.search(text):
            self._blame(pci, record, culprit)
        return True

    def _is_starting(self, record: Record) -> bool:
        return abs(record.seconds - self._started) <= _STARTING

    def _is_other_error(self, record: Record, text: str) -> bool:
        """Whether an unknown line is news. An incident brings many, such as its registers."""
        return not (
            record.level > ERROR
            or self._is_starting(record)
            or _near(self._latest, record.seconds, _IN_PROGRESS)
            or re.match(incident_kinds.HARMLESS, text)
        )

    def _address(self, stated: str | None, record: Record) -> str:
        if pci := stated or record.pci:
            if len(self._addresses) < _MAX_ADDRESSES:
                self._addresses.add(pci)
            return pci if pci in self._addresses else ""
        latest = self._latest
        return latest.pci if latest and _near(latest, record.seconds, _IN_PROGRESS) else ""

    def _note(self, line: Incident) -> None:
        serial = self._joined(line) or self._begin(line)
        so_far = self.recent[serial]
        after = line.last_seconds - so_far.seconds_since_boot
        if after - so_far.counted_after > _TOGETHER:
            so_far = replace(so_far, times=so_far.times + 1, counted_after=after)
        if line.kind == "ring_test" and re.search(incident_kinds.MAIN_RING, line.message):
            so_far = replace(so_far, message=line.message) if so_far.is_passing else so_far
        self.recent[serial] = replace(
            so_far,
            last_sequence=line.sequence,
            last_seconds=line.last_seconds,
            unrecoverable=so_far.unrecoverable or line.unrecoverable,
        )
        self._keep_open(line, serial)
        if line.kind != OTHER:
            self._latest = line
        if line.kind in ("ring_reset", "ring_reset_failed"):
            for (pci, kind, _), hung in self._open.items():
                if (pci, kind) == (line.pci, "ring_timeout") and hung in self.recent:
                    begun = line.kind == "ring_reset"
                    self.recent[hung] = replace(self.recent[hung], ring_reset=begun)
        if line.kind in ("ring_timeout", "page_fault"):
            self._unblamed[line.pci] = (line, serial)

    def _joined(self, line: Incident) -> int | None:
        if not (gap := KINDS[line.kind].gap):
            return None
        for pci in (line.pci, ""):
            serial = self._open.get((pci, line.kind, line.subject), 0)
            if _near(self.recent.get(serial), line.last_seconds, gap):
                return serial
        ring = line.subject.partition(" ")[0]
        for (pci, kind, subject), serial in self._open.items():
            if kind != line.kind or (pci != line.pci and "" not in (pci, line.pci)):
                continue
            # One hang often stops several rings at once.
            other_ring = kind == "ring_timeout" and subject.partition(" ")[0] != ring
            if other_ring and _near(self.recent.get(serial), line.last_seconds, _TOGETHER):
                return serial
            if not line.subject and _near(self.recent.get(serial), line.last_seconds, gap):
                return serial
        return None

    def _begin(self, line: Incident) -> int:
        self._serial += 1
        self.counts[line.pci, line.kind] += 1
        self.recent[self._serial] = line
        self.recent.pop(self._serial - MAX_RECENT, None)
        return self._serial

    def _keep_open(self, line: Incident, serial: int) -> None:
        key = (line.pci, line.kind, line.subject)
        self._open.pop(key, None)
        self._open[key] = serial
        if len(self._open) > _MAX_OPEN:
            del self._open[next(iter(self._open))]

    def _blame(self, pci: str, record: Record, culprit: re.Match[str]) -> None:
        waiting = self._unblamed.pop(pci, None) or self._unblamed.pop("", None)
        # The driver prints pid 0 when it does not know.
        if not waiting or not (pid := int(culprit[2])):
            return
        line, serial = waiting
        incident = self.recent.get(serial)
        if not incident or not _near(line, record.seconds, _TOGETHER):
            return
        if line.kind == "page_fault" and incident.pid not in (0, pid):
            # A new process has been given the pasid of one that has just died.
            incident, serial = line, self._begin(line)
            self._keep_open(line, serial)
        if not incident.pid:
            self.recent[serial] = replace(incident, process=culprit[1], pid=pid)


def _line(kind: str, pci: str, record: Record, text: str) -> Incident:
    place = (record.sequence, record.seconds)
    return Incident(kind, pci, text[:_MAX_MESSAGE], *place, *place)


def _near(incident: Incident | None, seconds: float, gap: float) -> bool:
    # Lines from different CPUs can be slightly out of order.
    return incident is not None and abs(seconds - incident.last_seconds) <= gap
