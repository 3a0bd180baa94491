"""A secure fleet's move from SQLite to PostgreSQL, with real collectors."""

import pytest

from apufleet.errors import Unavailable
from apufleet.v1.result_pb2 import VERDICT_PASS
from apufleet_collector.db import urls
from apufleet_collector.maintenance import backups
from tests.support.scripted_agent import case, enrol, hello
from tests.support.waiting import wait_for


def test_tokens_the_ca_and_a_job_in_flight_survive_a_move(fleet, script, postgres):
    collector, url = fleet.collector(secure=True), postgres.new_database()
    credential = enrol(collector, "halo")

    def connect(*attempts):
        agent = script.stream(collector, credential)
        agent.send(hello=hello("halo", attempts=attempts))
        agent.expect("welcome")
        agent.status()
        return agent

    agent = connect()
    [job] = script.operator(collector).submit()
    key = agent.accept().key
    ends = urls.sqlite(collector.state_dir / "collector.db"), urls.parse(url)
    with pytest.raises(Unavailable, match="stop it first"):
        backups.move(*ends)
    collector.stop()
    authority = (collector.state_dir / "ca.crt").read_bytes()
    backups.move(*ends)

    collector.start("--db", url)
    assert (collector.state_dir / "ca.crt").read_bytes() == authority
    agent, operator = connect(key), script.operator(collector)
    assert not agent.report(key, case("probe/a")).refusal
    assert operator.job(job.id).verdict == VERDICT_PASS

    agent.close()
    wait_for(lambda: not operator.host("halo").online, "the host to be offline")
    with collector.client() as client:
        client.remove_host("halo")
    assert not operator.call("ListHosts").hosts
    assert not operator.call("ListJobs").jobs
