"""The signs that someone else is at work. Each is a pure function, and gives its reason.

No reason holds a figure, so that it stays the same for as long as its cause does.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from apufleet_agent.idleness.observations import Client, Observation
from apufleet_agent.idleness.thresholds import Thresholds

# Some ROCm runtimes spin one core for as long as their process lives.
_SPINNING_CORES = 1.25


class Rates(NamedTuple):
    """A compute client's use of the CPU, in cores, and of files, in bytes a second."""

    cpu: float | None
    io: float | None


@dataclass(frozen=True)
class Span:
    """Two observations, over which rates are taken."""

    before: Observation
    now: Observation
    # A span shorter than this counts as this long, with nothing happening in the rest.
    least: float = 0

    @property
    def seconds(self) -> float:
        return max(self.now.time - self.before.time, self.least, 1e-3)

    def clients(self) -> Iterator[tuple[int, Client, Client]]:
        for pid, client in self.now.clients.items():
            if (earlier := self.before.clients.get(pid)) and earlier.name == client.name:
                yield pid, earlier, client

    def others(self) -> Iterator[tuple[int, Client, Client]]:
        """As `clients`, without a server that has worked for a job of ours."""
        borrowed = self.before.borrowed | self.now.borrowed
        return (each for each in self.clients() if each[0] not in borrowed)

    def rates(self, earlier: Client, client: Client) -> Rates:
        def rate(old: float | None, new: float | None) -> float | None:
            return None if old is None or new is None else (new - old) / self.seconds

        return Rates(
            rate(earlier.cpu_seconds, client.cpu_seconds), rate(earlier.io_bytes, client.io_bytes)
        )


@dataclass(frozen=True)
class Inputs:
    """All that the signs go by."""

    limits: Thresholds
    # Over the sustain time, and since the last poll.
    sustained: Span
    latest: Span
    # Recent observations since the host was last busy.
    calm: Sequence[Observation]
    settled: Mapping[int, Rates]
    # Whether the filtered sensors may still show a job of ours, and one on the GPU.
    ours: bool
    ours_on_gpu: bool

    @property
    def now(self) -> Observation:
        return self.latest.now


def _requests(inputs: Inputs) -> str | None:
    asked = [service for service in inputs.now.services if service.requests]
    return f"{asked[0].name} {asked[0].problem or 'has requests'}" if asked else None


def _new_client(inputs: Inputs) -> str | None:
    known = {pid for pid, earlier, _ in inputs.latest.clients() if earlier.computes}
    known |= inputs.now.borrowed | inputs.latest.before.borrowed
    new = [
        each.name for pid, each in inputs.now.clients.items() if each.computes and pid not in known
    ]
    return f"{new[0]} has opened the GPU" if new else None


def _memory_growth(inputs: Inputs) -> str | None:
    limit, now = inputs.limits.memory_growth, inputs.now
    borrowed = {pid for each in (*inputs.calm, now) for pid in each.borrowed}

    def held(observation: Observation) -> int:
        return sum(each.memory for pid, each in observation.clients.items() if pid not in borrowed)

    if held(now) - held(least := min(inputs.calm, key=held, default=now)) > limit:
        growth = {
            client.name: client.memory - least.clients.get(pid, Client("")).memory
            for pid, client in now.clients.items()
            if pid not in borrowed
        }
        return f"{max(growth, key=growth.__getitem__)} is taking GPU memory"
    # The driver's total also shows processes that are hidden, but cannot tell them from our worker.
    totals = [each.gpu_memory for each in inputs.calm if not each.own_gpu]
    if not inputs.ours_on_gpu and now.gpu_memory - min(totals, default=now.gpu_memory) > limit:
        return "something is taking GPU memory"
    return None


def _gpu_load(inputs: Inputs) -> str | None:
    """Detect ROCm work, which has no engine time. Idle ROCm processes pin `busy` alone."""
    limits = inputs.limits
    if inputs.ours_on_gpu:
        return None
    for gpu in inputs.now.gpus:
        # A job of ours on the CPU draws on the package and on DRAM, but not on the GPU's own power.
        powered = (gpu.power or 0) > limits.gpu_power
        shared = (gpu.dram_traffic or 0) > limits.dram_traffic or (
            gpu.power is None and (gpu.socket_power or 0) > limits.socket_power
        )
        if gpu.busy > limits.gpu_busy and (powered or (shared and not inputs.ours)):
            users = [client for client in inputs.now.clients.values() if client.computes]
            names = sorted({client.name for client in users})
            return f"{' or '.join(names[:3]) or 'something'} is using the GPU"
    return None


def _npu_load(inputs: Inputs) -> str | None:
    active = any((gpu.npu_busy or 0) > inputs.limits.npu_busy for gpu in inputs.now.gpus)
    return "the NPU is in use" if active else None


def _low_memory(inputs: Inputs) -> str | None:
    low = inputs.now.available is not None and inputs.now.available < inputs.limits.memory_low
    return "memory is low" if low else None


def _engine_time(inputs: Inputs, span: Span) -> str | None:
    for _, earlier, client in span.others():
        for engine, seconds in client.engine_seconds.items():
            limit = (
                inputs.limits.compute_engine if client.computes else inputs.limits.graphics_engine
            )
            if (seconds - earlier.engine_seconds.get(engine, 0)) / span.seconds > limit:
                return f"{client.name} is using the GPU"
    return None


def _client_stirring(inputs: Inputs, span: Span) -> str | None:
    """Detect a client's CPU time or I/O, all that shows of a ROCm request beside our load."""
    margins = (inputs.limits.client_cpu, inputs.limits.client_io)
    # Over a span that counts as longer than it was, the usual use is spread out likewise.
    share = (span.now.time - span.before.time) / span.seconds
    for pid, earlier, client in span.others():
        usual = inputs.settled.get(pid, Rates(None, None))
        for rate, settled, margin, what in zip(
            span.rates(earlier, client), usual, margins, ("CPU time", "I/O"), strict=True
        ):
            if rate is not None and settled is not None and rate > settled * share + margin:
                return f"{client.name} is at work, going by its {what}"
    return None


def _cpu_load(inputs: Inputs, span: Span) -> str | None:
    before, now = span.before.cpu, span.now.cpu
    if not before or not now or now.total <= before.total:
        return None
    foreign = now.busy - before.busy - (span.now.own_ticks - span.before.own_ticks)
    share = (span.now.time - span.before.time) / span.seconds
    cores = foreign / (now.total - before.total) * now.cpus * share
    for pid, earlier, client in span.others():
        if client.uses_kfd and pid in inputs.settled:
            cores -= min(span.rates(earlier, client).cpu or 0, _SPINNING_CORES)
    limit = max(inputs.limits.cpu * now.cpus, inputs.limits.cpu_floor)
    return "the CPU is in use" if cores > limit else None


# In the order in which they make the better reason.
_AT_ONCE: tuple[Callable[[Inputs], str | None], ...] = (_requests, _new_client)
_OVER_TIME = (_engine_time, _client_stirring, _cpu_load)
_FROM_LEVELS = (_memory_growth, _gpu_load, _npu_load, _low_memory)


def weigh(inputs: Inputs) -> tuple[str, bool]:
    """Why the host is busy, if it is, and whether some rate is too high but not yet for long."""
    reasons = [sign(inputs) for sign in _AT_ONCE]
    rising = [sign for sign in _OVER_TIME if sign(inputs, inputs.latest)]
    lasting = {sign: sign(inputs, inputs.sustained) for sign in rising}
    reasons.append(lasting.pop(_engine_time, None))
    reasons += [*(sign(inputs) for sign in _FROM_LEVELS), *lasting.values()]
    return next(filter(None, reasons), ""), bool(rising)
