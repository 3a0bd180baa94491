"""What `run` has found on this host, in the form from which `health` judges it.

The record outlasts the kept results, so no number of later runs can push a failure out.
"""

import contextlib
import fcntl
import hashlib
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
from google.protobuf.message import DecodeError

from apufleet import specs
from apufleet.errors import Unavailable
from apufleet.policy import check_runs, standings
from apufleet.state_dirs import write_atomically
from apufleet.v1.agent_pb2 import AttemptReport, Offer
from apufleet.v1.check_pb2 import Catalogue
from apufleet.v1.job_pb2 import JOB_STATE_FINISHED, Job
from apufleet.v1.result_pb2 import VERDICT_ERROR
from apufleet.v1.standing_pb2 import CASE_STATE_FAILED, HealthRecord, Standing
from apufleet_agent.config.origins import Origin
from apufleet_agent.config.runtimes import RuntimeConfig
from apufleet_agent.health import faults
from apufleet_agent.health.faults import Faults
from apufleet_agent.health.own_record import OwnRecord
from apufleet_agent.health.state import SavedState
from apufleet_agent.runtimes.runtime import Inventory, Runtime
from apufleet_agent.telemetry.files import read_text
from apufleet_agent.telemetry.kernel_log import KernelEvents

FILE = "health.json"
# People keep a folder for each build of llama.cpp. Those with a failure are the last to go.
MAX_RUNTIMES = 16
# Seconds. Another run holds the lock for a fraction of one, unless it has been stopped.
_PATIENCE = 10


class Tested(msgspec.Struct, frozen=True):
    """A runtime that `run` has used."""

    origin: Origin
    # A HealthRecord.
    record: bytes = b""
    inventory: Inventory = Inventory()
    # A digest of its config, whose variables may be secret.
    settings: str = ""
    # Empty unless its config names one.
    device: str = ""
    checks: frozenset[str] = frozenset()
    basic_checks: tuple[str, ...] = ()
    # Unix times: of its last run, and of the last that was for its basic cases and that reached a
    # verdict on them.
    used_at: float = 0
    tried_at: float = 0
    judged_at: float = 0

    def standings(self, name: str) -> list[Standing]:
        """Return its standings, under the name that it goes by for now."""
        found = list(HealthRecord.FromString(self.record).standings)
        for each in found:
            each.runtime = name
        return found

    @property
    def had_gpu(self) -> bool:
        return HealthRecord.FromString(self.record).had_gpu

    @property
    def is_failing(self) -> bool:
        return any(standings.groups(each, CASE_STATE_FAILED) for each in self.standings(""))


class RunRecord(msgspec.Struct, frozen=True):
    # The latest first.
    runtimes: tuple[Tested, ...]
    faults: Faults = Faults()


class EndedRun(NamedTuple):
    job: Job
    origin: Origin
    runtime: Runtime
    # The runtime's device, if its config names one.
    device: str
    catalogue: Catalogue
    attempts: Sequence[tuple[Offer, AttemptReport]]
    kernel_events: KernelEvents | None


def folder(state_dir: Path) -> Path:
    """Return this machine's folder of runs. A cluster's nodes may share a home directory."""
    machine = hashlib.sha256(read_text("/etc/machine-id").encode()).hexdigest()[:8]
    return state_dir / "runs" / machine


@contextlib.contextmanager
def locked(runs: Path) -> Iterator[None]:
    """Make the folder and keep other writers out of it, or raise OSError."""
    runs.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + _PATIENCE
    with open(runs / "lock", "a") as lock:
        while True:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError as error:
                if time.monotonic() > deadline:
                    raise OSError(error.errno, "another run has it locked") from None
                time.sleep(0.02)
        yield


def load(runs: Path) -> RunRecord | None:
    """Return None if there is no record. Raise Unavailable for one that cannot be used."""
    path = runs / FILE
    try:
        record = msgspec.json.decode(path.read_bytes(), type=RunRecord)
        for each in record.runtimes:
            HealthRecord.FromString(each.record)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise Unavailable(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, DecodeError):
        raise Unavailable(f"{path} is damaged, or a run could not write it") from None
    return record


def save(runs: Path, record: RunRecord) -> None:
    # Readable, as a daemon's state is, so that a monitoring user can ask.
    write_atomically(runs / FILE, msgspec.json.encode(record), mode=0o644)


def discard(runs: Path) -> None:
    """Empty a record that lacks a failure and cannot be replaced. That works on a full disk too."""
    with contextlib.suppress(OSError):
        os.truncate(runs / FILE, 0)


def digest(config: RuntimeConfig) -> str:
    """Return a digest of what a runtime's config says beside its path."""
    rest = msgspec.structs.replace(config, python="", llama_cpp="", trial=False)
    return hashlib.sha256(msgspec.json.encode(rest)).hexdigest()[:16]


def after(before: RunRecord, run: EndedRun) -> RunRecord:
    """Return the record with one more run."""
    known = faults.after_log(before.faults, run.kernel_events) if run.kernel_events else Faults()
    for offer, report in run.attempts:
        known = faults.after_attempt(known, offer, report)
    others = [each for each in before.runtimes if each.origin.key != run.origin.key]
    own = next((each for each in before.runtimes if each.origin.key == run.origin.key), None)
    # A mistyped path, or a Python with no torch, is no runtime of the host's.
    is_mistake = not own and run.origin.flag and run.runtime.description.problem
    if is_mistake or not any(report.cases for _, report in run.attempts):
        return RunRecord(before.runtimes, known)
    spare = sorted(others, key=lambda each: not each.is_failing)[MAX_RUNTIMES - 1 :]
    kept = [each for each in others if each not in spare]
    return RunRecord((_tested(own or Tested(run.origin), run), *kept), known)


def _tested(before: Tested, run: EndedRun) -> Tested:
    job, described, now = run.job, run.runtime.description, time.time()
    had_gpu = before.had_gpu or described.device != "cpu"
    record = HealthRecord(standings=before.standings(job.spec.runtime), had_gpu=had_gpu)
    own = OwnRecord(SavedState(record=record.SerializeToString()), job.host, run.catalogue, {})
    for offer, report in run.attempts:
        own.add(offer, report, now)
    lacked = specs.lacking(run.catalogue, described.provides)
    basic = [name for name in own.saved.basic_checks if name not in lacked]
    device = check_runs.kind_of(run.device or described.device)
    tried = set(basic) <= {
        task.place.check
        for task in check_runs.tasks(job.spec, run.catalogue)
        if task.selection in (check_runs.WHOLE, check_runs.BRIEF)
        if (task.place.device, task.place.variant) == (device, "")
    }
    judged = tried and job.state == JOB_STATE_FINISHED and job.verdict != VERDICT_ERROR
    # A run without the config knows nothing of a site's checks, and must not end their failures.
    keeps_config = before.origin.config and not run.origin.config
    checks = frozenset(own.saved.check_names) - lacked
    return Tested(
        origin=before.origin if keeps_config else run.origin,
        record=own.saved.record,
        inventory=run.runtime.inventory,
        settings=before.settings if keeps_config else digest(run.runtime.launcher.config),
        device=run.device,
        checks=checks | before.checks if keeps_config else checks,
        basic_checks=tuple(basic),
        used_at=now,
        tried_at=now if tried else before.tried_at,
        judged_at=now if judged else before.judged_at,
    )
