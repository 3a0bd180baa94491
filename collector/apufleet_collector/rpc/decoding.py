"""Reading an agent's messages from the wire, even if their text is not UTF-8.

Protobuf refuses such a message whole, which would end the stream each time that it was resent.
"""

import functools
from collections.abc import Iterable
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.descriptor import FileDescriptor
from google.protobuf.descriptor_pb2 import DescriptorProto, FieldDescriptorProto
from google.protobuf.message import DecodeError, Message

from apufleet.v1 import agent_pb2
from apufleet.v1.agent_pb2 import ConnectRequest, ConnectResponse, EnrollRequest, EnrollResponse
from apufleet.v1.agent_pb2_grpc import AgentServiceServicer


def add_to(server: grpc.aio.Server, agents: AgentServiceServicer) -> None:
    """As the generated add_AgentServiceServicer_to_server, but for how requests are read."""
    handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
        "Connect": grpc.stream_stream_rpc_method_handler(
            agents.Connect, read_request, ConnectResponse.SerializeToString
        ),
        "Enroll": grpc.unary_unary_rpc_method_handler(
            agents.Enroll, EnrollRequest.FromString, EnrollResponse.SerializeToString
        ),
    }
    service = agent_pb2.DESCRIPTOR.services_by_name["AgentService"]
    assert handlers.keys() == set(service.methods_by_name)
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler(service.full_name, handlers)]
    )


def read_request(wire: bytes) -> ConnectRequest:
    try:
        return ConnectRequest.FromString(wire)
    except DecodeError:
        raw = _raw_request().FromString(wire)
        _mend(raw)
        return ConnectRequest.FromString(raw.SerializeToString())


@functools.cache
def _raw_request() -> type[Message]:
    """ConnectRequest with bytes for text, and lists for maps, which are the same on the wire."""
    pool, added = descriptor_pool.DescriptorPool(), set()

    def add(file: FileDescriptor) -> None:
        if file.name not in added:
            added.add(file.name)
            for needed in file.dependencies:
                add(needed)
            twin = descriptor_pb2.FileDescriptorProto.FromString(file.serialized_pb)
            _untext(twin.message_type)
            pool.Add(twin)

    add(agent_pb2.DESCRIPTOR)
    request = pool.FindMessageTypeByName(ConnectRequest.DESCRIPTOR.full_name)
    return message_factory.GetMessageClass(request)


def _untext(messages: Iterable[DescriptorProto]) -> None:
    for message in messages:
        message.options.ClearField("map_entry")
        _untext(message.nested_type)
        for field in message.field:
            if field.type == FieldDescriptorProto.TYPE_STRING:
                field.type = FieldDescriptorProto.TYPE_BYTES


def _mend(message: Message) -> None:
    """An agent sends no bytes that are not text."""
    for field, value in message.ListFields():
        if field.message_type:
            for part in value if field.is_repeated else [value]:
                _mend(part)
        elif field.type == FieldDescriptorProto.TYPE_BYTES and field.is_repeated:
            value[:] = [each.decode(errors="replace").encode() for each in value]
        elif field.type == FieldDescriptorProto.TYPE_BYTES:
            setattr(message, field.name, value.decode(errors="replace").encode())
