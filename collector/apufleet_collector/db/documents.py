"""Messages in JSON columns, in the same form that `--json` prints."""

from typing import Any, TypeVar

from google.protobuf import json_format
from google.protobuf.message import Message

M = TypeVar("M", bound=Message)


def dump(message: Message) -> dict[str, Any]:
    return json_format.MessageToDict(message, preserving_proto_field_name=True)


def load(document: dict[str, Any], into: M) -> M:
    # During an upgrade, a newer collector may be writing to the same database.
    return json_format.ParseDict(document, into, ignore_unknown_fields=True)
