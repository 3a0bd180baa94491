"""A synchronous client for the collector's FleetService."""

from apufleet.client.access import AccessCalls
from apufleet.client.analysis import AnalysisCalls
from apufleet.client.qualifying import Qualifying
from apufleet.client.scheduling import SchedulingCalls


class Client(Qualifying, SchedulingCalls, AnalysisCalls, AccessCalls):
    """Talks to one collector. Returns the API's own messages, and raises `apufleet.errors`.

    Without an `address`, it finds your `apufleet up`, or else asks 127.0.0.1:21152.
    Without a `token`, it takes APUFLEET_TOKEN, APUFLEET_TOKEN_FILE, or the admin token of a
    collector on this machine. `ca` is a file that takes the place of the CA that the token pins.

    `timeout` bounds each request, in seconds. `patience` is how long `watch` and `wait` keep
    trying a collector that has gone away after it once answered.
    """
