"""How the agent reaches a collector, and proves which host it is."""

import asyncio
import contextlib
import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import grpc

from apufleet import trust
from apufleet.errors import Denied, InvalidInput, Unavailable
from apufleet.names import Address
from apufleet.state_dirs import write_private
from apufleet.tokens import Secret
from apufleet.v1.agent_pb2 import EnrollRequest
from apufleet.v1.agent_pb2_grpc import AgentServiceStub
from apufleet_agent.daemon.settings import Access

log = logging.getLogger(__name__)

_ENROL_SECONDS = 30
Options = Sequence[tuple[str, Any]]


class Credentials:
    def __init__(self, access: Access, host: str, state_dir: Path) -> None:
        self._access, self._host = access, host
        # One file for each host name, since a credential is valid for only one.
        self._path = state_dir / "credentials" / host
        self._trusted: dict[Address, tuple[str, trust.Trust]] = {}
        self._pins: list[str] = []
        self._own: Secret | None = None
        if access.insecure:
            return
        join = access.join_token
        if self._path.exists():
            self._own = Secret.read(self._path)
        elif join:
            self._own = self._store(Secret.make(join.pin))
        else:
            raise InvalidInput(
                f"{host} has not joined yet: give --token-file, from `apufleet tokens create`; "
                "or --insecure, for a collector on this machine that runs with it"
            )
        # A new token may be for a new CA, or may be the wrong one, which must not cut the host off.
        self._pins = list(dict.fromkeys([join.pin, self._own.pin] if join else [self._own.pin]))

    def welcomed(self, address: Address) -> None:
        """From now on, trust the CA of the collector that knows this host."""
        if self._own and (pin := self._trusted[address][0]) != self._own.pin:
            self._own, self._pins = self._store(dataclasses.replace(self._own, pin=pin)), [pin]

    def rename(self, host: str) -> None:
        """Keep the credential under the host's new name too."""
        self._host, self._path = host, self._path.with_name(host)
        if self._own:
            self._store(self._own)

    async def channel(self, address: Address, options: Options) -> grpc.aio.Channel:
        if self._own is None:
            return grpc.aio.insecure_channel(str(address), options)
        return await self._secure(address, options, self._own)

    async def enrol(self, address: Address, options: Options) -> bool:
        """Register the stored credential with the collector. False means there is no join token."""
        if not (self._own and self._access.join_token):
            return False
        request = EnrollRequest(host=self._host, token_id=self._own.id, secret_hash=self._own.hash)
        async with await self._secure(address, options, self._access.join_token) as channel:
            try:
                await AgentServiceStub(channel).Enroll(request, timeout=_ENROL_SECONDS)
            except grpc.aio.AioRpcError as error:
                if error.code() == grpc.StatusCode.UNAUTHENTICATED:
                    advice = "`apufleet tokens create` makes a join token"
                    raise Denied(f"cannot join: {error.details()}; {advice}") from None
                if error.code() != grpc.StatusCode.FAILED_PRECONDITION:
                    raise Denied(f"cannot join: {trust.explain(error.details() or '')}") from None
                # The host has been readmitted, and its old credential stays dead.
                self._own = self._store(Secret.make(self._own.pin))
                return await self.enrol(address, options)
        log.info("joined as %s; the join token is no longer needed", self._host)
        return True

    async def _secure(self, address: Address, options: Options, token: Secret) -> grpc.aio.Channel:
        if address not in self._trusted:
            self._trusted[address] = await asyncio.to_thread(self._establish, address)
        trusted = self._trusted[address][1]
        credentials = trusted.credentials(token)
        return grpc.aio.secure_channel(str(address), credentials, (*options, *trusted.options))

    def _establish(self, address: Address) -> tuple[str, trust.Trust]:
        for pin in self._pins:
            with contextlib.suppress(Denied):
                return pin, trust.establish(address, pin, self._access.roots)
        raise Denied(
            "it has another CA than this host's token pins, so nothing was sent; if it is the "
            "right collector, give --token-file with a new join token from it"
        )

    def _store(self, credential: Secret) -> Secret:
        try:
            write_private(self._path, f"{credential.reveal()}\n".encode())
        except OSError as error:
            raise Unavailable(f"cannot write {self._path}: {error.strerror}") from None
        return credential
