"""The GPU driver's log lines, grouped into incidents by the log's own timestamps."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from typing import NamedTuple

from apufleet_agent.telemetry.kmsg import PCI, Record


class Kind(NamedTuple):
    description: str
    # Matches the start of a line, after the driver's prefix, so a process name cannot match.
    # Lines that differ in the group `subject` are separate incidents.
    pattern: str
    # Seconds of quiet that end an incident. With 0, each line is one.
    gap: float


# From amdgpu_job.c, amdgpu_device.c, gmc_v11_0.c, mes_v11_0.c, smu_cmn.c and drm_drv.c. Storms are
# rate-limited to a burst every 5 s, and a ring that stays hung is reported again every 2 to 60 s.
PATTERNS = {
    "ring_timeout": Kind(
        "Work on one of the GPU's rings hung",
        r"ring (?P<subject>\S+ timeout, (signaled seq=\d+|but soft recovered))",
        70,
    ),
    "ring_reset": Kind("The driver began to reset one ring", r"Starting \S+ ring reset", 0),
    "ring_reset_failed": Kind("Resetting one ring failed", r"Ring \S+ reset fail", 0),
    "reset": Kind("The driver began to reset the whole GPU", r"GPU reset begin", 0),
    "reset_failed": Kind(
        "A reset of the GPU failed, or recovery is turned off",
        r"GPU reset\(\d+\) failed|GPU reset end with ret = -?[1-9]|ASIC reset failed"
        r"|GPU Recovery Failed|GPU recovery disabled",
        70,
    ),
    "vram_lost": Kind("A reset lost the contents of GPU memory", r"VRAM is lost", 0),
    # "device wedged, but ..." follows a good recovery.
    "wedged": Kind("The GPU is unusable until it is recovered", r"device wedged(?!, but)", 15),
    "page_fault": Kind(
        "The GPU touched memory that it may not",
        r"\[(gfx|mm)hub\d*\] (\S+ )?page fault(.{0,60}?pasid:(?P<subject>\d+))?",
        15,
    ),
    "mes": Kind(
        "The firmware that schedules queues (MES) stopped answering",
        r"MES(\(\d+\))? (failed to respond to msg|ring buffer is full|might be in unrecoverable)"
        r"|failed to remove hardware queue from MES",
        15,
    ),
    "smu": Kind(
        "The firmware that manages power (SMU) stopped answering",
        r"SMU: (I'm not done with your previous command|No response)|SMU is in hanged state"
        r"|Failed to (export SMU metrics table|disable gfxoff)",
        30,
    ),
    "thermal": Kind("The GPU passed its critical temperature", r"GPU over temperature range", 15),
    "coredump": Kind(
        "The driver saved a dump, which it keeps for five minutes",
        r"AMDGPU device coredump file has been created",
        0,
    ),
    "svm_mapping": Kind(
        "Mapping host memory for the GPU exceeded the resident limit", r"SVM mapping failed", 15
    ),
    "killed_entity": Kind(
        "Work came from a process that was already killed", r"Trying to push to a killed entity", 15
    ),
}
# After these lines, the same trouble is a new incident however soon it comes.
_ENDINGS = {
    r"GPU reset\(\d+\) succeeded": (
        *("ring_timeout", "mes", "smu", "wedged", "reset_failed", "reset"),
    ),
    r"GPU reset succeeded|Ring \S+ reset succe|ring \S+ timeout, but soft": ("ring_timeout",),
    r"GPU reset begin": ("reset_failed",),
}

MAX_RECENT = 1000
_MAX_OPEN = 256
_MAX_ADDRESSES = 64
_MAX_MESSAGE = 300
# Seconds between lines that the driver prints together.
_TOGETHER = 2
# For this many seconds after a line of an incident, lines with no address are about its GPU.
_IN_PROGRESS = 15

_PREFIX = re.compile(
    rf"(?:amdgpu (?P<pci>{PCI}): |amdgpu: |\[drm\] "
    r"|\[drm:[\w.]+(?: \[(?:amdgpu|gpu_sched|amd_sched)\])?\] )"
    r"(?:amdgpu: |\[drm[^*]{0,100}?\] |\*ERROR\* |ERROR: |\s){0,8}"
)
_MATCHERS = {name: re.compile(kind.pattern) for name, kind in PATTERNS.items()}
_ENDERS = {re.compile(pattern): kinds for pattern, kinds in _ENDINGS.items()}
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


def is_gpu_record(record: Record) -> bool:
    return bool(_PREFIX.match(record.text))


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
        self._latest: Incident | None = None

    def add(self, record: Record) -> None:
        if not (prefix := _PREFIX.match(record.text)):
            return
        text = record.text[prefix.end() :]
        if culprit := _CULPRIT_LINE.match(text):
            self._blame(self._address(prefix["pci"], record), record, culprit)
            return
        for kind, matcher in _MATCHERS.items():
            if match := matcher.match(text):
                pci = self._address(prefix["pci"], record)
                place = (record.sequence, record.seconds)
                subject = (match.groupdict().get("subject") or "")[:_MAX_MESSAGE]
                self._note(Incident(kind, pci, text[:_MAX_MESSAGE], *place, *place, "", 0, subject))
                if culprit := _CULPRIT_INSIDE.search(text):
                    self._blame(pci, record, culprit)
                break
        for ender, kinds in _ENDERS.items():
            if ender.match(text):
                here = ("", self._address(prefix["pci"], record))
                self.recoveries |= {(here[1], kind): record.sequence for kind in kinds}
                for key in [key for key in self._open if key[0] in here and key[1] in kinds]:
                    del self._open[key]

    def _address(self, stated: str | None, record: Record) -> str:
        if pci := stated or record.pci:
            if len(self._addresses) < _MAX_ADDRESSES:
                self._addresses.add(pci)
            return pci if pci in self._addresses else ""
        latest = self._latest
        return latest.pci if latest and _near(latest, record.seconds, _IN_PROGRESS) else ""

    def _note(self, line: Incident) -> None:
        serial = self._joined(line) or self._begin(line)
        self.recent[serial] = replace(
            self.recent[serial], last_sequence=line.sequence, last_seconds=line.last_seconds
        )
        self._keep_open(line, serial)
        self._latest = line
        if line.kind in ("ring_timeout", "page_fault"):
            self._unblamed[line.pci] = (line, serial)

    def _joined(self, line: Incident) -> int | None:
        if not (gap := PATTERNS[line.kind].gap):
            return None
        for pci in (line.pci, ""):
            serial = self._open.get((pci, line.kind, line.subject), 0)
            if _near(self.recent.get(serial), line.last_seconds, gap):
                return serial
        if line.kind == "ring_timeout":
            # One hang often stops several rings at once.
            ring = line.subject.partition(" ")[0]
            for (pci, kind, subject), serial in self._open.items():
                other = (pci, kind) == (line.pci, line.kind) and subject.partition(" ")[0] != ring
                if other and _near(self.recent.get(serial), line.last_seconds, _TOGETHER):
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


def _near(incident: Incident | None, seconds: float, gap: float) -> bool:
    # Lines from different CPUs can be slightly out of order.
    return incident is not None and abs(seconds - incident.last_seconds) <= gap
