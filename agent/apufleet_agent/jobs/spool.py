"""The journals of attempts that the collector has not yet committed, one file each."""

import contextlib
import logging
import re
from pathlib import Path

from apufleet.errors import Unavailable
from apufleet.v1.agent_pb2 import AttemptKey
from apufleet_agent.jobs.journals import Journal, NewerFormat, recover

log = logging.getLogger(__name__)

_FILE = re.compile(r"([0-9A-Za-z]{1,64})-([0-9]{1,9})\.jsonl")
# Reports that the collector could not store are kept for a person to look at.
_REFUSED_KEPT = 20


def name_of(key: AttemptKey) -> str:
    return f"{key.job_id}-{key.number}"


class Spool:
    def __init__(self, directory: Path, boot_id: str) -> None:
        self._directory = directory
        self._boot_id = boot_id
        # By name_of(key), oldest first.
        self.journals: dict[str, Journal] = {}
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

    def begin(self, key: AttemptKey) -> Journal:
        """Raise OSError unless the start is safely on disk."""
        if not _FILE.fullmatch(file := f"{name_of(key)}.jsonl"):
            raise OSError(0, "the job's id cannot name a file")
        journal = Journal(key, self._directory / file)
        try:
            journal.begin(self._boot_id)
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
        # A file that stays is sent again after a restart, which is harmless.
        with contextlib.suppress(OSError):
            if not refusal:
                journal.path.unlink()
                return
            kept = journal.path.rename(journal.path.with_suffix(".refused"))
            log.error("the collector refused a report (%s); it is kept as %s", refusal, kept)
            refused = sorted(self._directory.glob("*.refused"), key=lambda p: p.stat().st_mtime)
            for old in refused[:-_REFUSED_KEPT]:
                old.unlink()
