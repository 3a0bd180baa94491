"""The status of the agent and its checks, in the state directory for `status` and `health`."""

import contextlib
import logging
import os
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import msgspec
from google.protobuf.message import DecodeError

from apufleet.policy import health, standings
from apufleet.policy.health_reasons import FINAL_FAULTS
from apufleet.state_dirs import write_atomically
from apufleet.v1 import standing_pb2
from apufleet.v1.health_pb2 import HealthReason
from apufleet.v1.standing_pb2 import HealthRecord, Standing
from apufleet_agent.health import faults, first_release
from apufleet_agent.health.faults import Faults

log = logging.getLogger(__name__)

FILE = "standing.json"
# A running agent writes the file at least this often.
BEAT_SECONDS = 15


class CheckStatus(NamedTuple):
    """A check's standing, summed up."""

    check: str
    runtime: str
    # "gpu" or "cpu".
    device: str
    verdict: str
    # When it last tested something, by the collector's clock.
    time: float
    job_id: str
    # The ids of cases.
    failing: set[str]
    quarantined: set[str]
    # Whether the collector has said if its build shares the failure, and what it said.
    answered: bool
    is_shared: bool


class RuntimeStatus(msgspec.Struct, frozen=True):
    device: str
    # Empty until its fingerprint has been read.
    build: str = ""
    problem: str = ""
    device_named: bool = False
    lacks: frozenset[str] = frozenset()
    in_use: bool = True
    trial: bool = False


class SavedState(msgspec.Struct, frozen=True):
    host: str = ""
    # Two HealthRecords: the collector's latest with this host's attempts since, and the failures
    # that the collector has no record of.
    record: bytes = b""
    unrecorded: bytes = b""
    # The attempts in the spool that the record counts.
    counted: tuple[str, ...] = ()
    # Seconds by which the collector's clock is ahead of this host's. The record goes by the first.
    clock_offset: float = 0
    check_names: tuple[str, ...] = ()
    basic_checks: tuple[str, ...] = ()
    runtimes: dict[str, RuntimeStatus] = {}
    faults: Faults = Faults()
    # The rest holds only while this process is running, but a stuck worker outlasts it.
    pid: int = 0
    # One recent moment, on the monotonic clock and on the kernel log's.
    beat: float = 0
    log_time: float = 0
    state: str = ""
    state_reason: str = ""
    collector: str = ""
    connected: bool = False
    running_job: str = ""
    attention: str = ""
    spooled_reports: int = 0
    spooled_bytes: int = 0
    attempts: dict[str, int] = {}

    @property
    def checks(self) -> list[CheckStatus]:
        """The checks of the runtimes as they are configured, without any variant."""
        both = (HealthRecord.FromString(each) for each in (self.record, self.unrecorded))
        found = {
            (each.check, each.runtime, each.device): each
            for record in both
            for each in record.standings
            if standings.has_results(each)
            and not each.variant
            and each.runtime in (self.runtimes or [each.runtime])
            and not self._lacks(each)
        }
        return [_summary(found[key]) for key in sorted(found)]

    def _lacks(self, standing: Standing) -> bool:
        runtime = self.runtimes.get(standing.runtime)
        return runtime is not None and standing.check in runtime.lacks

    def own_reasons(self, now: float, log_now: float) -> list[HealthReason]:
        """List the reasons that a collector can know only from this agent."""
        gravest = sorted(self.faults.unrecovered, key=lambda each: each.kind not in FINAL_FAULTS)
        found = [faults.reason(self.host, each, log_now, now) for each in gravest]
        for standing in HealthRecord.FromString(self.unrecorded).standings:
            if standing.check in self.check_names and not self._lacks(standing):
                found += health.failures(self.host, standing)
        return found

    def assess(
        self,
        now: float,
        log_now: float,
        runtimes: Collection[str] = (),
        max_age: float | None = None,
    ) -> health.Assessment:
        """Judge the host by these runtimes, or by all. `now` is by the collector's clock."""
        record = HealthRecord.FromString(self.record)
        facts = health.Facts(
            host=self.host,
            runtimes=[
                health.RuntimeFacts(name, **msgspec.structs.asdict(each))
                for name, each in self.runtimes.items()
            ],
            checks=self.check_names,
            basic_checks=self.basic_checks,
            standings=record.standings,
            requirements=record.requirements,
            reported=[*self.own_reasons(now, log_now), *record.findings],
            attention=self.attention,
            had_gpu=record.had_gpu,
        )
        return health.assess(health.by_runtimes(facts, runtimes), now, max_age)


def decode(content: bytes) -> SavedState | None:
    """Read what this or an earlier release has saved, or return None if it is damaged."""
    try:
        saved = msgspec.json.decode(content, type=SavedState)
        for record in (saved.record, saved.unrecorded):
            HealthRecord.FromString(record)
        old = [] if saved.host else first_release.standings(content)
    except (ValueError, DecodeError):
        return None
    if not old:
        return saved
    return msgspec.structs.replace(
        saved,
        record=HealthRecord(standings=old).SerializeToString(),
        check_names=tuple(each.check for each in old),
        runtimes=saved.runtimes or {each.runtime: RuntimeStatus(each.device) for each in old},
    )


def load(state_dir: Path) -> SavedState | None:
    try:
        return decode((state_dir / FILE).read_bytes())
    except OSError:
        return None


def save(state_dir: Path, saved: SavedState) -> bool:
    """Return whether it was written."""
    path = state_dir / FILE
    try:
        # Readable so that `status` works for every user, and written too often to sync.
        write_atomically(path, msgspec.json.encode(saved), mode=0o644, sync=False)
    except OSError as error:
        log.warning("cannot write %s: %s", path, error.strerror)
        return False
    return True


def discard(state_dir: Path) -> None:
    """Empty a file that is out of date and cannot be replaced. That works on a full disk too."""
    with contextlib.suppress(OSError):
        os.truncate(state_dir / FILE, 0)


def _summary(standing: Standing) -> CheckStatus:
    def ids(state: standing_pb2.CaseState.ValueType) -> set[str]:
        return {each for group in standings.groups(standing, state) for each in group.ids}

    return CheckStatus(
        check=standing.check,
        runtime=standing.runtime,
        device=standing.device,
        verdict=standings.verdict(standing),
        time=standings.last_tested(standing),
        job_id=standings.evidence(standing).job_id,
        failing=ids(standing_pb2.CASE_STATE_FAILED),
        quarantined=ids(standing_pb2.CASE_STATE_QUARANTINED),
        answered=standing.HasField("shared"),
        is_shared=standing.shared,
    )
