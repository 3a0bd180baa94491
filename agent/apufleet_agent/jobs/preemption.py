"""When an attempt gives way to the host's users, and which cases it leaves out for them."""

import time
from typing import Any

from apufleet.case_fields import HAZARDOUS, QUARANTINED
from apufleet.case_ids import includes
from apufleet.v1 import host_pb2, result_pb2
from apufleet.v1.agent_pb2 import Offer
from apufleet.v1.result_pb2 import VERDICT_SKIP, VERDICT_WARN, CaseResult, Conditions
from apufleet_agent.idleness.monitor import IdleMonitor
from apufleet_checks.hazards import hazard_of


def uses_gpu(offer: Offer) -> bool:
    return any(device != "cpu" for device in offer.spec.devices)


def heeds_cordon(offer: Offer) -> bool:
    """Whether a cordon stops the job, as it does those that no person submitted."""
    return bool(offer.schedule) or offer.rerun


class Preemption:
    def __init__(self, offer: Offer, monitor: IdleMonitor) -> None:
        self.monitor = monitor
        self.state = monitor.judgement.state
        self._offer = offer
        self._started = time.monotonic()
        # When the first result came, and when the present case began.
        self._first_result: float | None = None
        self._case = self._started

    @property
    def unattended(self) -> bool:
        return not self._offer.now

    @property
    def allows_reset(self) -> bool:
        """Whether someone has asked to follow up a case that harms the GPU."""
        return self._offer.spec.follow_up.allow_reset

    async def reason_not_to_start(self) -> str:
        """Look at a resting card, whose load would be taken for ours once the job has begun."""
        if not await self.monitor.poll_cards():
            return ""
        if self.monitor.judgement.intrusion:
            self.state = self.monitor.judgement.state
        return self.reason_to_yield()

    def reason_to_yield(self) -> str:
        offer, monitor = self._offer, self.monitor
        if monitor.hold or monitor.judgement.too_hot:
            return monitor.hold or monitor.judgement.intrusion
        if heeds_cordon(offer) and monitor.cordon:
            return monitor.cordon
        elapsed = time.monotonic() - self._started
        if offer.HasField("window") and elapsed >= offer.window.ToNanoseconds() / 1e9:
            return "the schedule's window has closed"
        return monitor.judgement.intrusion if self.unattended else ""

    def begin_case(self, made_progress: bool) -> str:
        """Note a case's start. Return a reason to pause first and check on a ROCm client."""
        self._case = time.monotonic()
        unwatched = self.monitor.judgement.unwatched if self.unattended else ()
        if self._first_result is None:
            self._first_result = self._case if made_progress else None
        elif unwatched and self._case - self._first_result >= self.monitor.limits.slice:
            return f"pausing to see whether {unwatched[0]} is at work"
        return ""

    def withheld(self, case: CaseResult, digest: str) -> CaseResult | None:
        """Return the verdict and the reason for a case that must not run on this stack now."""
        for each in () if self.allows_reset else self._offer.quarantined:
            if each.fingerprint_digest == digest and includes(case.id, each.case_id):
                return CaseResult(
                    verdict=VERDICT_WARN,
                    withheld=result_pb2.WITHHELD_QUARANTINED,
                    message=f"{QUARANTINED}, since {each.reason}; see `apufleet quarantine`",
                )
        return self.hazardous(case)

    def hazardous(self, case: CaseResult) -> CaseResult | None:
        """As `withheld`, but only for the sake of those who are using the host."""
        judgement = self.monitor.judgement
        at_stake = "a model is resident" if judgement.residents else "a desktop is in use"
        exposed = self.unattended and judgement.is_shared
        if exposed and case.device != "cpu" and (hazard := hazard_of(case.id)):
            return CaseResult(
                verdict=VERDICT_SKIP,
                withheld=result_pb2.WITHHELD_HAZARDOUS,
                message=f"{HAZARDOUS} {at_stake}, since {hazard}; use --now",
            )
        return None

    def capped(self, budget: dict[str, Any]) -> dict[str, Any]:
        if not self.unattended or not self.monitor.judgement.residents:
            return budget
        cap = int(self.monitor.limits.resident_budget)
        sizes = {key: budget[key] for key in ("gpu_budget", "host_budget")}
        return budget | {
            key: cap if size is None else min(size, cap) for key, size in sizes.items()
        }

    async def conditions(self) -> Conditions.ValueType:
        """Rate the case that has just ended, after a poll for work that began since the last."""
        await self.monitor.poll()
        judgement = self.monitor.judgement
        if self.state == host_pb2.HOST_STATE_BUSY or judgement.suspicious_at >= self._case:
            return result_pb2.CONDITIONS_DISTURBED
        if judgement.unwatched or not judgement.history:
            return result_pb2.CONDITIONS_UNWATCHED
        return (
            result_pb2.CONDITIONS_RESIDENT if judgement.residents else result_pb2.CONDITIONS_CLEAN
        )
