"""Server reflection that keeps the comments, so that `grpcurl describe` is documentation."""

from collections.abc import AsyncIterator, Iterable
from importlib import resources
from typing import Any

import grpc
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from grpc_reflection.v1alpha import reflection, reflection_pb2_grpc


class _Commented(reflection.aio.ReflectionServicer):
    """Answers as usual, then swaps each of our files for its copy with source information."""

    def __init__(self, services: Iterable[str]) -> None:
        super().__init__(services)
        stored = resources.files("apufleet.v1").joinpath("descriptors.binpb").read_bytes()
        self._files = {
            file.name: file.SerializeToString()
            for file in FileDescriptorSet.FromString(stored).file
        }

    async def ServerReflectionInfo(  # type: ignore[override]
        self, request_iterator: Any, context: Any
    ) -> AsyncIterator[Any]:
        responses: Any = super().ServerReflectionInfo(request_iterator, context)
        async for response in responses:
            files = response.file_descriptor_response.file_descriptor_proto
            for index, file in enumerate(files):
                files[index] = self._files.get(FileDescriptorProto.FromString(file).name, file)
            yield response


def add_to(server: grpc.aio.Server, services: Iterable[str]) -> None:
    servicer = _Commented([*services, reflection.SERVICE_NAME])
    reflection_pb2_grpc.add_ServerReflectionServicer_to_server(servicer, server)  # type: ignore[no-untyped-call]
