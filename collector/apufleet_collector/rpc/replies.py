"""Replies that fit in a message, however much the hosts have said."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

from google.protobuf.message import Message

from apufleet.errors import InvalidInput
from apufleet.v1.job_pb2 import Job
from apufleet_collector.rpc import sizes

P = ParamSpec("P")
M = TypeVar("M", bound=Message)

# Leaves room for the response around it.
_MOST_BYTES = sizes.MAX_MESSAGE_BYTES - 4096


def fitting(read: Callable[P, M]) -> Callable[P, M]:
    """For Database.read, so that the cutting too is done away from the event loop."""

    def read_and_fit(*args: P.args, **kwargs: P.kwargs) -> M:
        reply = read(*args, **kwargs)
        if sizes.shorten(reply, _MOST_BYTES):
            return reply
        if not isinstance(reply, Job):
            raise InvalidInput(
                f"the reply would take more than {sizes.MAX_MESSAGE_BYTES >> 20} MiB; "
                "ask for less, or for a smaller page_size"
            )
        _abridge(reply)
        return reply

    return read_and_fit


def _abridge(job: Job) -> None:
    job.reason = "; ".join(filter(None, [job.reason, "it is too large to be shown whole"]))
    for case in (*job.cases, *job.superseded_cases):
        sizes.drop_samples(case)
    for parts in (job.superseded_cases, job.cases, job.attempts):
        while parts and job.ByteSize() > _MOST_BYTES:
            del parts[len(parts) * 3 // 4 :]
