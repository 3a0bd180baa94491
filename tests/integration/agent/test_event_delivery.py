"""From a kernel log, through a real agent and a real collector, to `apufleet events`."""

import json

from tests.support.kernel_logs import GPU, RESET, SMU, LogFile, culprit, fault
from tests.support.waiting import wait_for


def test_each_event_arrives_once_whatever_restarts(fleet, tmp_path):
    log = LogFile(tmp_path / "root")
    log.add(10, fault(), culprit("py\x1b[2Jthon", 42))
    collector = fleet.collector()
    agent = fleet.agent("halo", collector, root=log.root)
    saved = agent.state_dir / "events.json"

    def stored_with(kind):
        with collector.client() as client:
            wait_for(lambda: list(client.events(kinds=kind)), f"a {kind} event")
            return [event.kind for event in client.events()]

    def waiting():
        return json.loads(saved.read_text())["waiting"]

    assert stored_with("page_fault") == ["page_fault"]
    wait_for(lambda: not waiting(), "the acknowledgement")

    # With no record of any acknowledgement, the agent sends everything again.
    agent.kill()
    saved.unlink()
    log.add(20, SMU)
    agent.start()
    assert stored_with("smu") == ["smu", "page_fault"]
    wait_for(lambda: not waiting(), "the acknowledgement")

    collector.kill()
    log.add(30, RESET)
    wait_for(waiting, "the event to be on disk")
    agent.kill()
    log.boot("second-boot")
    collector.start()
    agent.start()
    assert stored_with("reset") == ["reset", "smu", "page_fault"]

    table = collector.cli("events", "--host", "halo", "--since", "1h").stdout
    assert f"halo  {GPU}  page_fault  py\\x1b[2Jthon (42)" in table
    newest = collector.cli("events", "--json", "--kind", "smu,reset", "--limit", "1")
    assert [event["kind"] for event in json.loads(newest.stdout)] == ["reset"]
    assert "--limit 0" in newest.stderr
    assert "No event matches" in collector.cli("events", "--kind", "thermal").stdout
    for option, typed, meant in (("--kind", "pagefault", "page_fault"), ("--host", "hal", "halo")):
        refused = collector.cli("events", option, typed)
        assert refused.returncode == 2
        assert f"did you mean '{meant}'" in refused.stderr
