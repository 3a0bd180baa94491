"""The calls about tokens, the admission of hosts, and the record of changes."""

import itertools
from collections.abc import Iterator
from datetime import datetime

from apufleet.client.connection import Connection
from apufleet.requests import Time, numbered, set_end
from apufleet.v1 import access_pb2 as api


class AccessCalls(Connection):
    def create_token(
        self, role: str = "join", *, name: str = "", lifetime: datetime | Time | None = None
    ) -> api.CreateTokenResponse:
        """For a role of "join", "viewer", "submitter" or "admin". Keep its `secret`."""
        request = api.CreateTokenRequest(
            name=name, role=numbered("role", role, api.Role.items())[0]
        )
        if lifetime is not None:
            set_end(request.lifetime, lifetime)
        # A repeat after a lost reply would leave a token that nobody holds.
        self._ping()
        return self._call(self._stub.CreateToken, request, retry=0)

    def tokens(self, *, ended: bool = False, agents: bool = False) -> Iterator[api.Token]:
        """Oldest first."""
        request = api.ListTokensRequest(ended=ended, agents=agents, page_size=self._page_size)
        for page in self._pages(self._stub.ListTokens, request):
            yield from page.tokens

    def revoke_token(self, token: str | api.Token = "", *, host: str = "") -> api.Token:
        """By its id, or the credential of a host."""
        typed = token if isinstance(token, str) else token.id
        return self._call(self._stub.RevokeToken, api.RevokeTokenRequest(id=typed, host=host)).token

    def readmit(self, host: str) -> None:
        """Let the next agent with a join token take this name, and the history with it."""
        self._call(self._stub.ReadmitHost, api.ReadmitHostRequest(name=host))

    def rename_host(self, host: str, name: str, *, replace: bool = False) -> None:
        """Keep its history. `replace` deletes a host that its agent has made under that name."""
        request = api.RenameHostRequest(name=host, new_name=name, replace=replace)
        # A repeat after a lost reply would find no such host.
        self._ping()
        self._call(self._stub.RenameHost, request, retry=0)

    def remove_host(self, host: str) -> None:
        """Delete a retired host, with its jobs, results and findings."""
        self._call(self._stub.DeleteHost, api.DeleteHostRequest(name=host))

    def changes(self, *, actor: str = "", limit: int | None = None) -> Iterator[api.Change]:
        """Who changed what, newest first."""
        size = min(limit or self._page_size, self._page_size)
        pages = self._pages(
            self._stub.ListChanges, api.ListChangesRequest(actor=actor, page_size=size)
        )
        return itertools.islice((change for page in pages for change in page.changes), limit)
