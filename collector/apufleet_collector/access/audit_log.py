"""The audit log: who changed what. Each entry is committed with its change."""

from datetime import datetime

from google.protobuf import text_format
from google.protobuf.message import Message
from sqlalchemy import Connection, insert, select

from apufleet.v1.access_pb2 import Change, ListChangesRequest, ListChangesResponse
from apufleet_collector.access.tokens import Caller
from apufleet_collector.db import pagination
from apufleet_collector.db.schema import changes

_MAX_REQUEST = 2000
_UNRECORDED = ("request_id", "secret_hash")


def record(db: Connection, who: Caller, request: Message, now: datetime) -> None:
    shown = type(request)()
    shown.CopyFrom(request)
    for field in _UNRECORDED:
        if field in shown.DESCRIPTOR.fields_by_name:
            shown.ClearField(field)
    db.execute(
        insert(changes),
        {
            "made_at": now,
            "actor": who.name,
            "token_id": who.token_id,
            "method": request.DESCRIPTOR.name.removesuffix("Request"),
            "request": text_format.MessageToString(shown, as_one_line=True)[:_MAX_REQUEST],
        },
    )


def page(db: Connection, request: ListChangesRequest) -> ListChangesResponse:
    query = select(changes)
    if request.actor:
        query = query.where(changes.c.actor == request.actor)
    rows, token = pagination.CHANGES.fetch(db, query, request)
    found = (
        Change(
            time=r.made_at, actor=r.actor, token_id=r.token_id, method=r.method, request=r.request
        )
        for r in rows
    )
    return ListChangesResponse(changes=found, next_page_token=token)
