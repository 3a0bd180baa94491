"""The processes of a server that a job is testing. Their work is ours for that time."""

from collections.abc import Collection

from apufleet_agent.telemetry.processes import read_process_stat
from apufleet_checks import marked


class Borrowing:
    def __init__(self, pid: int, only_new: bool) -> None:
        """`pid` is the server's, or 0 if it is not known, and then any process may be the server.

        With `only_new`, the children that it has already stay the users', as Ollama's runners do.
        """
        self.pid = pid
        self.only_new = only_new
        self._earlier = marked.with_descendants([pid]) if pid else set()
        # By pid, the ticks at the last look.
        self._ticks: dict[int, int] | None = None
        self._seen: set[int] = set()

    def update(self, clients: Collection[int]) -> tuple[int | None, set[int], set[int]]:
        """Return their ticks since the last call if known, their pids, and those that are new."""
        if not self.pid:
            return None, set(clients), set()
        family = marked.with_descendants([self.pid])
        stats = {pid: stat for pid in family if (stat := read_process_stat(pid))}
        ticks = {pid: stat.ticks + stat.children_ticks for pid, stat in stats.items()}
        before, self._ticks = ticks if self._ticks is None else self._ticks, ticks
        theirs = self._earlier - {self.pid} if self.only_new else set()
        # A child that has ended is counted, whole, in its parent.
        used = sum(ticks[pid] for pid in ticks.keys() - theirs) - sum(
            before[pid] for pid in before.keys() - (theirs & ticks.keys())
        )
        self._seen |= family
        return used if used >= 0 else None, self._seen - theirs, self._seen - self._earlier
