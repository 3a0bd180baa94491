"""What --json prints: protobuf's JSON form, with the field names of the .proto."""

import json
from collections.abc import Iterable
from typing import Any

from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message


def dumps(messages: Message | Iterable[Message], *, indent: int | None = 2) -> str:
    """One message as an object, or several as an array. With no indent it is one line."""
    value = _plain(messages) if isinstance(messages, Message) else list(map(_plain, messages))
    return json.dumps(value, indent=indent)


def _plain(message: Message) -> dict[str, Any]:
    return MessageToDict(
        message, preserving_proto_field_name=True, always_print_fields_with_no_presence=True
    )
