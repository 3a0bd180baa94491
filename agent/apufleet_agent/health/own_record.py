"""The agent's copy of its health record: the collector's latest, and its own attempts since."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterable, Mapping

import msgspec

from apufleet.policy import check_runs, health, standings
from apufleet.policy.check_runs import Place
from apufleet.v1.agent_pb2 import AttemptReport, Offer
from apufleet.v1.check_pb2 import Catalogue
from apufleet.v1.standing_pb2 import CASE_STATE_FAILED, HealthRecord, Standing
from apufleet_agent.health.state import SavedState
from apufleet_agent.reports import harm
from apufleet_agent.reports.journal import Journal

log = logging.getLogger(__name__)

# Seconds. A smaller difference is the time that a message or a reading takes.
_CLOCKS_AGREE = 1


class OwnRecord:
    def __init__(
        self, saved: SavedState, host: str, catalogue: Catalogue, journals: Mapping[str, Journal]
    ) -> None:
        if saved.host not in ("", host):
            log.warning("the state directory was %s's, so its verdicts are left out", saved.host)
            saved = SavedState(counted=tuple(journals))
        self._catalogue = catalogue
        # The part of the agent's state that this class keeps.
        self.saved = SavedState(
            host=host,
            record=saved.record,
            unrecorded=saved.unrecorded,
            counted=saved.counted,
            clock_offset=saved.clock_offset,
            check_names=tuple(check.name for check in catalogue.checks),
            basic_checks=tuple(check_runs.basic_checks(catalogue)),
        )
        # The collector's time at this host's boot, once it is known.
        self._booted: float | None = None
        self.catch_up(journals, _last_written)

    def rename(self, host: str) -> None:
        self._change(host=host)

    def now(self) -> float:
        """Return the time by the collector's clock."""
        return time.time() + self.saved.clock_offset

    def follow_clock(self) -> None:
        """Make up for any step of this host's clock since the collector last gave its time."""
        if self._booted is not None:
            offset = self._booted + _since_boot() - time.time()
            if abs(offset - self.saved.clock_offset) > _CLOCKS_AGREE:
                self._change(clock_offset=offset)

    def catch_up(
        self,
        journals: Mapping[str, Journal],
        end_of: Callable[[Journal], float] = lambda _: time.time(),
    ) -> None:
        """Count the spool's attempts that have ended, each once. By default, they have just now."""
        self.follow_clock()
        ended = {name: journal for name, journal in journals.items() if journal.ended}
        for name, journal in ended.items():
            if name not in self.saved.counted and journal.offer is not None:
                self.add(journal.offer, journal.report, end_of(journal) + self.saved.clock_offset)
        self._change(counted=tuple(ended))

    def add(self, offer: Offer, report: AttemptReport, ended_at: float) -> None:
        record = HealthRecord.FromString(self.saved.record)
        known, unrecorded = _by_place(record), _by_place(self._unrecorded)
        asked = {*known, *map(health.place_asked, record.requirements)}
        same_stack = report.attempt.fingerprint.digest in ("", offer.fingerprint_digest)
        earlier = offer.finished if same_stack else []
        for run in check_runs.split(offer.spec, self._catalogue, report, earlier, ended_at):
            # An experiment with variables says nothing of the runtime as it is used.
            if not run.place.variant or offer.schedule or run.place in asked:
                known[run.place] = standings.after(known.get(run.place), run)
            if run.place in unrecorded:
                unrecorded[run.place] = standings.after(unrecorded[run.place], run)
        self._keep(record, known, unrecorded.values())

    def replace(self, record: HealthRecord) -> None:
        """Take the collector's word, but keep any failure from a run that it has not counted.

        That is one whose report it could not analyse, or has lost to the restoring of a backup.
        """
        theirs, unrecorded = _by_place(record), _by_place(self._unrecorded)
        for place, own in _by_place(HealthRecord.FromString(self.saved.record)).items():
            counted = theirs[place].runs if place in theirs else 0
            # A collector leaves out a variant that no schedule runs any more.
            if own.runs > counted and (place in theirs or not place.variant):
                kept = unrecorded.setdefault(place, Standing(**place._asdict(), latest=own.latest))
                kept.troubles.extend(own.troubles)
        self._booted = record.time - _since_boot()
        self.follow_clock()
        self._keep(record, theirs, unrecorded.values())

    def withdraw_power_loss(self, job_id: str) -> None:
        """Forget that the host went down during a job, which the collector knows to have ended."""
        record, unrecorded = HealthRecord.FromString(self.saved.record), self._unrecorded
        for standing in (*record.standings, *unrecorded.standings):
            for group in standings.groups(standing, CASE_STATE_FAILED):
                if group.run.job_id == job_id and group.message.startswith(harm.POWER_LOSS):
                    standing.troubles.remove(group)
        self._keep(record, _by_place(record), unrecorded.standings)

    @property
    def _unrecorded(self) -> HealthRecord:
        return HealthRecord.FromString(self.saved.unrecorded)

    def _keep(
        self, record: HealthRecord, known: Mapping[Place, Standing], others: Iterable[Standing]
    ) -> None:
        kept = HealthRecord(
            standings=known.values(),
            requirements=record.requirements,
            findings=record.findings,
            had_gpu=record.had_gpu,
        )
        left = (_failures_beyond(each, known.get(standings.place_of(each))) for each in others)
        unrecorded = HealthRecord(standings=[each for each in left if each.troubles])
        self._change(record=kept.SerializeToString(), unrecorded=unrecorded.SerializeToString())

    def _change(self, **fields: object) -> None:
        self.saved = msgspec.structs.replace(self.saved, **fields)


def _by_place(record: HealthRecord) -> dict[Place, Standing]:
    return {standings.place_of(each): each for each in record.standings}


def _failures_beyond(standing: Standing, known: Standing | None) -> Standing:
    """Cut a standing down to the failing cases that another does not hold to be wrong."""
    left = Standing(**standings.place_of(standing)._asdict(), latest=standing.latest, shared=False)
    seen = standings.keys(standings.groups(known, *standings.WRONG)) if known else set()
    for group in standings.groups(standing, CASE_STATE_FAILED):
        if ids := [each for each in group.ids if (group.device, each) not in seen]:
            seen |= standings.keys([group])
            left.troubles.append(group)
            left.troubles[-1].ids[:] = ids
    return left


def _last_written(journal: Journal) -> float:
    with contextlib.suppress(OSError):
        if journal.path:
            return min(journal.path.stat().st_mtime, time.time())
    return time.time()


def _since_boot() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)
