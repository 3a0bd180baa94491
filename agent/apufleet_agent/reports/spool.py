"""Reports on disk until the collector has committed them, and when each is sent again."""

import contextlib
import itertools
import logging
import re
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from apufleet.errors import Unavailable
from apufleet.v1.agent_pb2 import AttemptKey, AttemptReport, Offer
from apufleet_agent.reports import limits
from apufleet_agent.reports.journal import Journal, NewerFormat, recover

log = logging.getLogger(__name__)

_FILE = re.compile(r"([0-9A-Za-z]{1,64})-([0-9]{1,9})\.jsonl")
# Reports that the collector could not store are kept for a person to look at.
_REFUSED_KEPT = 20
# Past either, the host takes no work. The spool is also held in memory.
MAX_REPORTS = 100
MAX_BYTES = 128 << 20
_PROBE_BYTES = 64 << 10
# Times that a collector says that the report is at fault, before the next smaller form is tried.
_REJECTIONS = 3
# Connections in a row that end with the report unacknowledged: about two minutes' worth.
_FAILURES = 10
_REST_SECONDS = 3600
# With the rests, that is a week: enough for someone to mend a database or free its disk.
_MOST_FAILURES = _FAILURES + 7 * 24


def name_of(key: AttemptKey) -> str:
    return f"{key.job_id}-{key.number}"


class Spool:
    def __init__(self, directory: Path, boot_id: str) -> None:
        self._directory = directory
        self._boot_id = boot_id
        # By name_of(key), oldest first.
        self.journals: dict[str, Journal] = {}
        self._deliveries: dict[str, Delivery] = {}
        # Answered reports whose files a read-only disk has kept, each with any refusal.
        self._leftovers: list[tuple[Journal, str]] = []
        try:
            directory.mkdir(mode=0o700, exist_ok=True)
            paths = sorted(directory.iterdir(), key=lambda path: path.lstat().st_mtime)
        except OSError as error:
            raise Unavailable(f"cannot use the spool {directory}: {error.strerror}") from None
        for path in paths:
            if match := _FILE.fullmatch(path.name):
                key = AttemptKey(job_id=match[1], number=int(match[2]))
                try:
                    self.journals[name_of(key)] = recover(key, path, boot_id)
                except NewerFormat:
                    log.error("%s is from a newer apufleet, and is left as it is", path)
                except OSError as error:
                    log.error("cannot read %s: %s", path, error.strerror)

    @property
    def overflow(self) -> str:
        """Why no attempt should begin, if the spool is too large."""
        count, size = len(self.journals), sum(each.size for each in self.journals.values())
        if count < MAX_REPORTS and size < MAX_BYTES:
            return ""
        return (
            f"its spool is full: {count} reports of {size >> 20} MiB await a collector, "
            f"and the limits are {MAX_REPORTS} and {MAX_BYTES >> 20} MiB"
        )

    def is_writable(self) -> bool:
        try:
            self._directory.mkdir(mode=0o700, exist_ok=True)
            self._remove_leftovers()
            with tempfile.TemporaryFile(dir=self._directory) as file:
                file.write(bytes(_PROBE_BYTES))
        except OSError:
            return False
        return True

    def due(self) -> dict[str, Journal]:
        """Return the journals that are not waiting to be retried later."""
        now = time.monotonic()
        resting = {name for name, each in self._deliveries.items() if each.rests_until > now}
        return {name: each for name, each in self.journals.items() if name not in resting}

    def report(self, name: str) -> AttemptReport:
        """Return a report to send: whole, or only its verdicts after repeated rejections."""
        whole, delivery = self.journals[name].report, self._deliveries.get(name, Delivery())
        return limits.brief_report(whole) if delivery.verdicts_only else whole

    def has_failed(self, name: str) -> bool:
        return name in self._deliveries

    def note_failure(self, name: str, cause: str, rejected: bool) -> None:
        """Count a stream that ended while the collector was handling this report."""
        now = time.monotonic()
        delivery = self._deliveries.get(name, Delivery()).after_failure(rejected, now)
        self._deliveries[name] = delivery
        if delivery.hopeless:
            self.forget(self.journals[name].report.key, f"{delivery.failures} times: {cause}")
        elif delivery.rests_until > now:
            log.error("the collector keeps failing on report %s (%s); it rests", name, cause)

    def begin(self, key: AttemptKey, offer: Offer | None = None) -> Journal:
        """Start an attempt's journal. Raise OSError unless its first line is safely on disk."""
        if not _FILE.fullmatch(file := f"{name_of(key)}.jsonl"):
            raise OSError(0, "the job's id cannot name a file")
        journal = Journal(key, self._directory / file)
        try:
            self._remove_leftovers()
            journal.begin(self._boot_id, offer)
        except OSError:
            with contextlib.suppress(OSError):
                (self._directory / file).unlink()
            raise
        self.journals[name_of(key)] = journal
        return journal

    def forget(self, key: AttemptKey, refusal: str) -> None:
        journal = self.journals.get(name_of(key))
        if not journal or not journal.path or not journal.ended:
            return
        del self.journals[name_of(key)]
        if self._deliveries.pop(name_of(key), Delivery()).verdicts_only:
            refusal = refusal or "it took only the verdicts"
        self._leftovers.append((journal, refusal))
        # A file that stays is sent again after a restart, and the collector passes over it.
        with contextlib.suppress(OSError):
            self._remove_leftovers()

    def _remove_leftovers(self) -> None:
        while self._leftovers:
            journal, refusal = self._leftovers[0]
            assert journal.path
            with contextlib.suppress(FileNotFoundError):
                if refusal:
                    journal.catch_up()
                    self._keep_refused(journal.path, refusal)
                else:
                    journal.path.unlink()
            del self._leftovers[0]

    def _keep_refused(self, path: Path, refusal: str) -> None:
        # After two restores, one attempt's number may be refused twice.
        names = (path.with_suffix(f"{f'.{n}' * (n > 1)}.refused") for n in itertools.count(1))
        kept = path.rename(next(name for name in names if not name.exists()))
        log.error("the collector refused a report (%s); it is kept as %s", refusal, kept)
        others = set(self._directory.glob("*.refused")) - {kept}
        size = kept.stat().st_size
        for count, old in enumerate(sorted(others, key=lambda p: -p.stat().st_mtime), 2):
            size += old.stat().st_size
            if count > _REFUSED_KEPT or size > MAX_BYTES:
                old.unlink()


@dataclass(frozen=True)
class Delivery:
    failures: int = 0
    rejections: int = 0
    # On the monotonic clock. Until then the report is not listed or sent, and the host takes work.
    rests_until: float = 0

    def after_failure(self, rejected: bool, now: float) -> "Delivery":
        failures = self.failures + 1
        rest = _REST_SECONDS if failures >= _FAILURES else 0
        return Delivery(failures, self.rejections + rejected, now + rest)

    @property
    def verdicts_only(self) -> bool:
        return self.rejections >= _REJECTIONS

    @property
    def hopeless(self) -> bool:
        return self.rejections >= 2 * _REJECTIONS or self.failures >= _MOST_FAILURES
