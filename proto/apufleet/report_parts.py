"""A large report as it travels: compressed, and in parts that a slow link carries in a second."""

import zlib
from collections.abc import Iterator

from google.protobuf.message import DecodeError

from apufleet.errors import InvalidInput
from apufleet.v1.agent_pb2 import AttemptReport, ConnectRequest, ReportPart

PART_BYTES = 32 << 10


def requests(report: AttemptReport) -> Iterator[ConnectRequest]:
    """Yield the messages that carry a report. A small one goes as it is."""
    if report.ByteSize() <= PART_BYTES:
        yield ConnectRequest(report=report)
        return
    packed = pack(report)
    for start in range(0, len(packed), PART_BYTES):
        end = start + PART_BYTES
        part = ReportPart(data=packed[start:end], last=end >= len(packed))
        yield ConnectRequest(report_part=part)


def pack(report: AttemptReport, level: int = zlib.Z_DEFAULT_COMPRESSION) -> bytes:
    return zlib.compress(report.SerializeToString(), level)


def unpack(packed: bytes, most_bytes: int) -> AttemptReport:
    inflater = zlib.decompressobj()
    try:
        whole = inflater.decompress(packed, most_bytes)
        if not inflater.eof:
            raise InvalidInput(
                f"a report's parts are cut short, or hold over {most_bytes >> 20} MiB"
            )
        return AttemptReport.FromString(whole)
    except (zlib.error, DecodeError) as error:
        raise InvalidInput(f"a report's parts cannot be read: {error}") from None
