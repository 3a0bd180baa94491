"""The calls about scheduled work: cordons, labels, schedules and quarantines."""

import uuid
from collections.abc import Iterable, Iterator, Mapping

from apufleet.client.connection import Connection
from apufleet.requests import Names, listed
from apufleet.v1 import fleet_pb2 as api
from apufleet.v1.host_pb2 import Host
from apufleet.v1.job_pb2 import Job
from apufleet.v1.quarantine_pb2 import Quarantine
from apufleet.v1.schedule_pb2 import Schedule


class SchedulingCalls(Connection):
    def cordon(
        self,
        hosts: Names = (),
        *,
        labels: Mapping[str, str] | None = None,
        all: bool = False,
        reason: str = "",
    ) -> list[Host]:
        """Stop the scheduled work of the hosts chosen by `hosts`, `labels` or `all`."""
        chosen = api.HostSelector(names=listed(hosts), labels=labels, all=all)
        request = api.CordonHostsRequest(hosts=chosen, cordoned=True, reason=reason)
        return list(self._call(self._stub.CordonHosts, request).hosts)

    def uncordon(
        self, hosts: Names = (), *, labels: Mapping[str, str] | None = None, all: bool = False
    ) -> list[Host]:
        chosen = api.HostSelector(names=listed(hosts), labels=labels, all=all)
        return list(self._call(self._stub.CordonHosts, api.CordonHostsRequest(hosts=chosen)).hosts)

    def label(
        self,
        hosts: Names = (),
        *,
        labels: Mapping[str, str] | None = None,
        all: bool = False,
        set: Mapping[str, str] | None = None,
        remove: Names = (),
    ) -> list[Host]:
        """Set and remove labels of the hosts chosen by `hosts`, `labels` or `all`."""
        chosen = api.HostSelector(names=listed(hosts), labels=labels, all=all)
        request = api.LabelHostsRequest(hosts=chosen, labels=set, remove=listed(remove))
        return list(self._call(self._stub.LabelHosts, request).hosts)

    def apply_schedules(
        self,
        schedules: Iterable[Schedule],
        *,
        prune: bool = False,
        dry_run: bool = False,
        unpause: Names = (),
    ) -> list[api.ScheduleChange]:
        """Create or replace all of these or, if one is wrong, none. `prune` deletes the rest."""
        request = api.ApplySchedulesRequest(
            schedules=schedules, prune=prune, dry_run=dry_run, unpause=listed(unpause)
        )
        return list(self._call(self._stub.ApplySchedules, request).changes)

    def schedules(self) -> Iterator[Schedule]:
        """By name, with their next times."""
        request = api.ListSchedulesRequest(page_size=self._page_size)
        for page in self._pages(self._stub.ListSchedules, request):
            yield from page.schedules

    def pause_schedule(self, name: str) -> Schedule:
        request = api.PauseScheduleRequest(name=name, paused=True)
        return self._call(self._stub.PauseSchedule, request).schedule

    def resume_schedule(self, name: str) -> Schedule:
        return self._call(self._stub.PauseSchedule, api.PauseScheduleRequest(name=name)).schedule

    def run_schedule(self, name: str, *, request_id: str = "") -> list[Job]:
        """Fire it now. Its jobs wait for idleness, but not for a window."""
        request = api.RunScheduleRequest(name=name, request_id=request_id or str(uuid.uuid4()))
        return list(self._call(self._stub.RunSchedule, request).jobs)

    def remove_schedule(self, name: str) -> Schedule:
        """Delete it and cancel its unfinished jobs. Results are kept."""
        return self._call(self._stub.DeleteSchedule, api.DeleteScheduleRequest(name=name)).schedule

    def quarantines(self) -> Iterator[Quarantine]:
        """Newest first."""
        request = api.ListQuarantinesRequest(page_size=self._page_size)
        for page in self._pages(self._stub.ListQuarantines, request):
            yield from page.quarantines

    def clear_quarantine(self, quarantine: str | Quarantine) -> Quarantine:
        typed = quarantine if isinstance(quarantine, str) else quarantine.id
        request = api.ClearQuarantineRequest(id=typed)
        return self._call(self._stub.ClearQuarantine, request).quarantine
