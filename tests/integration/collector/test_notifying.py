"""Real collectors that send to receivers on loopback."""

import json

import pytest

from tests.support.fleet import run
from tests.support.receivers import SECRET
from tests.support.scripted_agent import case
from tests.support.waiting import wait_for

BEGUN, ENDED = "halo is failing probe", "halo is no longer failing probe"


def check(agent, operator, verdict):
    operator.submit("halo")
    agent.report(agent.accept().key, case("probe/kernel", verdict))
    agent.status()


def test_messages_outlast_a_crash_and_bad_receivers_and_no_url_gets_out(
    fleet, script, listen, tmp_path
):
    good, down, hanging = listen(), listen(), listen()
    down.status = good.status = 503
    hanging.answering.clear()
    config = tmp_path / "collector.toml"
    config.write_text(f"notify = {json.dumps([hanging.url, down.ntfy, good.url])}")
    collector = fleet.collector("--config", config, "--public-url", "https://fleet.example/")
    check(script.agent(collector, "halo"), script.operator(collector), "fail")
    collector.kill()
    good.status = 200
    collector.start()
    wait_for(lambda: good.got and hanging.tries, "the message")
    link = good.got[0]["message"].splitlines()[-1]
    assert link.startswith("https://fleet.example/findings/")
    assert collector.get(link.removeprefix("https://fleet.example"))[0] == 200
    check(script.agent(collector, "halo"), script.operator(collector), "pass")
    wait_for(lambda: len(good.got) == 2, "the second message")

    wait_for(lambda: 'waiting{receiver="json-2"} 0' in collector.metrics(), "it to be recorded")
    wait_for(lambda: 'failures{receiver="ntfy"} 0' not in collector.metrics(), "a failed try")
    shown = [collector.cli("status").stdout, collector.get("/")[1]]
    for text in shown:
        assert "2 notifications not delivered to ntfy" in text
        assert "HTTP status 503" in text
    shown += [collector.cli("status", "--json").stdout, collector.metrics()]
    assert [each["name"] for each in json.loads(shown[-2])["receivers"]] == [
        "json",
        "json-2",
        "ntfy",
    ]
    assert 'apufleet_notifications_waiting{receiver="ntfy"} 2' in shown[-1]
    assert (collector.stop(), hanging.got) == (0, [])

    down.status = 200
    collector.start()
    wait_for(lambda: len(down.got) == 2, "the messages that waited")
    assert good.titles == down.titles == [BEGUN, ENDED]
    backup = ["backup", tmp_path / "backup", "--state-dir", collector.state_dir]
    assert run("apufleet-collector", *backup).returncode == 0
    assert SECRET not in "".join(shown)
    for path in tmp_path.rglob("*"):
        assert path == config or path.is_dir() or SECRET.encode() not in path.read_bytes(), path


def test_several_collectors_send_a_message_once(fleet, script, listen, postgres):
    hook, url = listen(), postgres.new_database()
    for name in "ab":
        fleet.collector("--db", url, "--notify", hook.url, name=name)
    silent = fleet.collector("--db", url, name="c")
    agent, operator = script.agent(silent, "halo"), script.operator(silent)
    hook.answering.clear()
    check(agent, operator, "fail")
    wait_for(lambda: hook.tries, "the first message")
    check(agent, operator, "pass")
    wait_for(lambda: 'waiting{receiver="json"} 2' in silent.metrics(), "the second to wait")
    hook.answering.set()
    wait_for(lambda: 'waiting{receiver="json"} 0' in silent.metrics(), "both to be sent")
    assert (hook.titles, hook.tries) == ([BEGUN, ENDED], 2)
    refused = silent.cli("notify", "test")
    assert (refused.returncode, "no receivers" in refused.stderr) == (2, True)


def test_one_command_sends_a_test_with_or_without_a_collector(fleet, listen, monkeypatch):
    good, bad = listen(), listen()
    bad.status = 404
    monkeypatch.setenv("APUFLEET_NOTIFY", f"{good.url}\n{bad.ntfy}")
    collector = fleet.collector(secure=True)
    outcomes = [run("apufleet", "notify", "test")]
    monkeypatch.delenv("APUFLEET_NOTIFY")
    outcomes.append(collector.cli("notify", "test"))
    for each in outcomes:
        assert (each.returncode, each.stderr) == (1, "")
        assert (
            each.stdout == "json  delivered\nntfy  not delivered: it answers with HTTP status 404\n"
        )
    assert good.titles == ["A test from apufleet"] * 2


@pytest.mark.parametrize("mistake", ["two after one flag", "no comma", "not UTF-8"])
def test_a_mistake_beside_a_url_does_not_repeat_it(tmp_path, mistake):
    url, config = f"json://127.0.0.1/{SECRET}", tmp_path / "collector.toml"
    config.write_text(f'notify = [\n"{url}"\n"{url}"\n]')
    arguments = {
        "two after one flag": ["--notify", url, url],
        "no comma": ["--config", config],
        "not UTF-8": ["--notify", f"{url}\udcff"],
    }
    refused = run("apufleet-collector", "serve", "--state-dir", tmp_path, *arguments[mistake])
    assert (refused.returncode, "json://..." in refused.stderr) == (2, True)
    assert SECRET not in refused.stderr
