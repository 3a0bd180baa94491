"""The host's state, as a pure function of its recent observations."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from apufleet.v1 import host_pb2
from apufleet.v1.host_pb2 import HostState
from apufleet_agent.idleness.observations import Observation, Service
from apufleet_agent.idleness.signals import Inputs, Rates, Span, weigh
from apufleet_agent.idleness.thresholds import Thresholds

STATES = ("idle", "resident", "busy", "held", "unknown")

# How far back memory's growth is measured, and the least time over which a settled rate is learnt.
_HISTORY_SECONDS = 5
# Over less than this, one frame of a compositor would look like full load.
_SHORTEST_SPAN = 0.1
_UNSEEN = "a process that cannot be seen"
# More than the driver and a plain desktop hold.
_UNSEEN_BYTES = 1 << 30
# An overheated host must cool by this much.
_COOLING = 10
# A desktop that has drawn nothing for this long is not in use.
_DESKTOP_SECONDS = 900


@dataclass(frozen=True)
class Judgement:
    """What the observations so far come to. `advance` makes the next from the last."""

    state: HostState.ValueType = host_pb2.HOST_STATE_UNKNOWN
    reason: str = "it has not been watched for long enough"
    # What shows that someone is at work at this very moment.
    intrusion: str = ""
    # When some rate was last too high, though perhaps not for long enough to count.
    suspicious_at: float = -math.inf
    too_hot: bool = False
    # Who holds a model, and which of them could work on the GPU unseen beside a job of ours.
    residents: tuple[str, ...] = ()
    unwatched: tuple[str, ...] = ()
    desktop_in_use: bool = False

    # The rest is what `advance` remembers. Times are those of observations.
    history: tuple[Observation, ...] = ()
    settled: Mapping[int, Rates] = field(default_factory=dict)
    quiet_since: float = -math.inf
    last_intrusion: str = ""
    readable_at: float = -math.inf
    own_job_at: float = -math.inf
    own_gpu_at: float = -math.inf
    drawn_at: float = -math.inf

    @property
    def is_shared(self) -> bool:
        """Whether a GPU reset would cost someone a model or a desktop."""
        return bool(self.residents) or self.desktop_in_use

    @property
    def is_free(self) -> bool:
        return self.state in (host_pb2.HOST_STATE_IDLE, host_pb2.HOST_STATE_RESIDENT)


def advance(last: Judgement, now: Observation, limits: Thresholds) -> Judgement:
    if now.unreadable:
        return _blind(last, now, limits)
    earlier = last.history[-1] if last.history else now
    own_job_at = now.time if now.own_job or earlier.own_job else last.own_job_at
    own_gpu_at = now.time if now.own_gpu or earlier.own_gpu else last.own_gpu_at
    old_enough = [each for each in last.history if each.time <= now.time - limits.sustain]
    inputs = Inputs(
        limits=limits,
        sustained=Span(
            _baseline(last.history[max(len(old_enough) - 1, 0) :], now), now, limits.sustain
        ),
        latest=Span(earlier, now, _SHORTEST_SPAN),
        calm=[each for each in last.history if each.time >= last.quiet_since],
        settled=last.settled,
        ours=now.time <= own_job_at + limits.afterglow,
        ours_on_gpu=now.time <= own_gpu_at + limits.afterglow,
    )
    intrusion, suspicious = weigh(inputs)
    ceiling = limits.temperature - _COOLING * last.too_hot
    too_hot = now.temperature is not None and now.temperature >= ceiling
    intrusion = "it is too hot" if too_hot else intrusion
    drawn_at = now.time if _is_drawing(inputs.latest) else last.drawn_at
    span = max(_HISTORY_SECONDS, limits.sustain)
    recent = (each for each in last.history if each.time > now.time - span)
    watched = {service.process for service in now.services if service.is_watched}
    # Of several servers with one name, any may be the one at work.
    watched -= {service.process for service in now.services if service.requests is None}
    rocm = {c.name for pid, c in now.clients.items() if c.uses_kfd and pid not in now.borrowed}
    # While our own memory is part of the driver's total, the last answer is kept.
    unseen = _UNSEEN in last.unwatched if inputs.ours_on_gpu else _has_unseen_client(now)
    judgement = Judgement(
        intrusion=intrusion,
        suspicious_at=now.time if suspicious or intrusion else last.suspicious_at,
        too_hot=too_hot,
        residents=_residents(now, limits) or (last.residents if inputs.ours_on_gpu else ()),
        unwatched=(*sorted(rocm - watched), *[_UNSEEN] * unseen, *filter(None, [now.blind_to])),
        desktop_in_use=now.time < drawn_at + _DESKTOP_SECONDS,
        history=(*[each for each in old_enough[-1:] if each.time <= now.time - span], *recent, now),
        settled=_settle(last.settled, inputs),
        # Work may have gone on until just before the first poll that shows none.
        quiet_since=now.time
        if intrusion or last.intrusion or not last.history
        else last.quiet_since,
        last_intrusion=intrusion or last.last_intrusion,
        readable_at=now.time,
        own_job_at=own_job_at,
        own_gpu_at=own_gpu_at,
        drawn_at=drawn_at,
    )
    # One observation gives no rates.
    quiet = bool(last.history) and now.time - judgement.quiet_since >= limits.settle
    return _with_state(judgement, quiet, now.services)


def _baseline(since: Sequence[Observation], now: Observation) -> Observation:
    """Return the first observation, with each later client added as it was first seen."""
    clients = {pid: client for each in reversed(since) for pid, client in each.clients.items()}
    return replace(since[0], clients=clients) if since else now


def _with_state(judgement: Judgement, quiet: bool, services: Sequence[Service]) -> Judgement:
    if judgement.intrusion:
        return replace(judgement, state=host_pb2.HOST_STATE_BUSY, reason=judgement.intrusion)
    if not quiet and judgement.last_intrusion:
        reason = f"settling; a moment ago, {judgement.last_intrusion}"
        return replace(judgement, state=host_pb2.HOST_STATE_BUSY, reason=reason)
    if not quiet:
        return judgement
    state, reason = host_pb2.HOST_STATE_IDLE, "nothing else is at work"
    if names := judgement.residents:
        state = host_pb2.HOST_STATE_RESIDENT
        reason = f"{', '.join(names[:3])} {'hold' if names[1:] else 'holds'} the GPU, at rest"
    problems = [f"{each.name} {each.problem}" for each in services if each.problem]
    return replace(judgement, state=state, reason="; ".join([reason, *problems[:3]]))


def _blind(last: Judgement, now: Observation, limits: Thresholds) -> Judgement:
    """Judge an unreadable host. One failed read passes; a longer gap voids what came before."""
    if now.time - last.readable_at <= 2 * limits.sustain:
        return replace(last, suspicious_at=now.time)
    return Judgement(
        reason=now.unreadable,
        intrusion=now.unreadable,
        too_hot=last.too_hot,
        own_job_at=now.time if now.own_job else last.own_job_at,
        own_gpu_at=now.time if now.own_gpu else last.own_gpu_at,
        drawn_at=last.drawn_at,
    )


def _residents(now: Observation, limits: Thresholds) -> tuple[str, ...]:
    clients = now.clients.values()
    theirs = [each for pid, each in now.clients.items() if pid not in now.started_for_us]
    names = {each.name for each in theirs if each.computes or each.memory >= limits.model_size}
    unseen = now.gpu_memory - sum(each.memory for each in clients)
    if not names and not now.own_gpu and unseen >= limits.model_size:
        return (_UNSEEN,)
    return tuple(sorted(names))


def _has_unseen_client(now: Observation) -> bool:
    """Whether a hidden process holds GPU memory, such as another user's Vulkan server."""
    unattributed = now.gpu_memory - sum(each.memory for each in now.clients.values())
    probed = any(service.is_watched for service in now.services)
    return now.hidden and unattributed >= _UNSEEN_BYTES and not probed


def _is_drawing(span: Span) -> bool:
    before = {pid: earlier.engine_seconds.get("gfx", 0) for pid, earlier, _ in span.clients()}
    first_poll = span.before is span.now
    return any(
        not client.computes
        and client.engine_seconds.get("gfx", 0) > (0 if first_poll else before.get(pid, 0))
        for pid, client in span.now.clients.items()
    )


def _settle(settled: Mapping[int, Rates], inputs: Inputs) -> dict[int, Rates]:
    """Update each compute client's usual rates: a moving mean, frozen during our jobs."""
    span = inputs.latest
    if span.before is span.now:
        return {}
    memory = max(inputs.limits.settle / 4, _HISTORY_SECONDS)
    weight = 0.0 if span.now.own_job else -math.expm1(-span.seconds / memory)

    def blend(usual: float | None, rate: float | None) -> float | None:
        return rate if usual is None or rate is None else usual + weight * (rate - usual)

    return {
        pid: Rates(*map(blend, settled.get(pid, (None, None)), span.rates(earlier, client)))
        for pid, earlier, client in span.clients()
        if client.computes
    }
