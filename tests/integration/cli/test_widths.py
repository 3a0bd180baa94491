"""Every command's output fits 80 columns, on a fleet whose names and messages are all long."""

import re
from datetime import UTC, datetime, timedelta

import click
import pytest
from click.testing import CliRunner

from apufleet.v1.agent_pb2 import AgedEvent
from apufleet_agent.config.installation import BARE
from apufleet_cli.main import main
from apufleet_collector.db import urls
from apufleet_collector.db.database import opened
from apufleet_collector.hosts import kernel_events
from tests.support.fleet import Fleet
from tests.support.made_up_results import wrong
from tests.support.scripted_agent import case, schedule, timing
from tests.support.stores import Store

HOSTS = [f"strix-halo-node-{n:04}.rack-17.hall-b.datacentre.example.org" for n in range(4)]
RUNTIME, SCHEDULE = "rocm-nightly-in-a-toolbox-container", "every-night-on-the-machines-of-hall-b"
TIMED = "llm-speed/Qwen3-235B-A22B-Instruct-2507-UD-Q3_K_XL-00001-of-00003.gguf/generate"
BROKEN = "numerics/normalisation/group-norm-with-channels-last-and-an-odd-width/backward/bf16"
PROSE = "the kernel wrote past the end of a buffer, and the driver gave up waiting for it " * 2
OLD = {"kernel": "6.18.9-200.fc43.x86_64", "torch": "2.10.0a0+rocm7.10.0a20251015.git5a1b2c3d"}
NEW = {"kernel": "6.19.2-300.fc44.x86_64", "torch": "2.11.0a0+rocm7.12.0a20260201.git9e8f7a6b"}
# In order. JOB is a job that failed, GOOD an earlier one, and ID the first id in the last output.
COMMANDS = f"""
status
hosts
hosts {HOSTS[0]}
checks
checks numerics quick
jobs
show JOB
watch JOB
watch JOB GOOD
watch ALL
compare GOOD JOB
compare {HOSTS[0]} {HOSTS[3]}
history
history --host {HOSTS[0]}
history {TIMED} --host {HOSTS[0]}
stacks
events
findings list
findings show ID
findings list
findings ack ID
findings list
findings accept ID
schedules list
schedules list {SCHEDULE}
schedules pause {SCHEDULE}
schedules resume {SCHEDULE}
schedules run {SCHEDULE}
schedules add {SCHEDULE}-too quick --every 1h
schedules remove {SCHEDULE}-too
quarantine list
quarantine clear ID
known-issues add {BROKEN} --job JOB --reason reported-upstream
known-issues list
known-issues remove ID
tokens create --role viewer --name the-dashboard-on-the-wall-of-the-operations-room
tokens list
tokens revoke ID
cordon --all
uncordon --all
submit quick --all
cancel ID
label {HOSTS[0]} canary=yes
rename {HOSTS[2]} halo-2
readmit {HOSTS[3]}
retire {HOSTS[3]} --yes
changes
""".strip().splitlines()
# These print no table of a fleet's names, or print for another program.
OTHERS = {"up", "demo", "completion", "export", "notify test", "schedules apply"}
# These wait for an agent.
OTHERS |= {"qualify", "repro"}
# A command, a URL or a token stays on one line, to be pasted.
TO_PASTE = re.compile(r"(^\W*|: )(apufleet(-agent)? |https?://|apf1\.)")


def build(store):
    """Two hosts take an update, after which they are slower and one of them is wrong."""
    store.now = datetime.now(UTC) - timedelta(days=17)
    labels = {"purpose": "fine-tuning-and-evaluation-of-large-models", "owner": "platform-team"}
    said = {"runtime": RUNTIME, "labels": labels, "catalogue": BARE.catalogue()}
    epochs = [store.connect(name, stack=OLD, **said) for name in HOSTS]
    store.apply(schedule(SCHEDULE, every={"seconds": 86400}))
    days = []
    for day in range(16):
        store.live(86400, *epochs)
        days.append([])
        for at, epoch in enumerate(epochs):
            updated = at < 2 and day >= 12
            cases = [
                timing(TIMED, (2e13 if updated else 3e13) + day % 3 * 1e11),
                wrong(BROKEN, stderr=PROSE) if updated and not at else case(BROKEN),
                case(f"{BROKEN}-again", "skip", message=PROSE),
            ]
            harm = {"harm": {"case_id": BROKEN, "reason": PROSE}} if (day, at) == (15, 2) else {}
            days[-1].append(store.run(epoch, *cases, stack=NEW if updated else OLD, **harm).id)
            while updated and store.jobs(host=HOSTS[at], states=["JOB_STATE_QUEUED"]):
                store.run(epoch, cases[0], stack=NEW)
    event = {"sequence": 1, "kind": "reset", "pci": "0000:c5:00.0", "message": PROSE}
    store.write(kernel_events.store, epochs[0].host_id, [AgedEvent(event=event)])
    return {"GOOD": days[0][:1], "JOB": days[-1][:1], "ALL": days[-1]}


@pytest.fixture(scope="module")
def printed(tmp_path_factory):
    """The output of each command, and of the same with --verbose if it has that."""
    directory = tmp_path_factory.mktemp("widths")
    with opened(urls.sqlite(directory / "long.db")) as database:
        ids = build(Store(database))
    fleet, found = Fleet(directory), {}
    collector = fleet.collector("--db", f"sqlite:///{directory}/long.db", secure=True)
    env = {"APUFLEET_COLLECTOR": collector.address, "APUFLEET_TOKEN": collector.admin_token}
    try:
        for line in COMMANDS:
            has_verbose = any(each.name == "verbose" for each in _command(line.split()).params)
            for typed in [f"{line} --verbose"] * has_verbose + [line]:
                arguments = [each for word in typed.split() for each in ids.get(word, [word])]
                done = CliRunner().invoke(main, arguments, env=env, catch_exceptions=False)
                assert done.exit_code != 2, (typed, done.output)
                found[typed] = done.stdout
            ids["ID"] = re.findall(r"(?:^|finding: +| {4})([0-9a-f]{8,})\b", done.stdout, re.M)[-1:]
    finally:
        fleet.close()
    return found


def _command(words, group=main):
    command = group.commands[words[0]]
    return _command(words[1:], command) if isinstance(command, click.Group) else command


def test_no_line_is_too_long(printed):
    assert all(printed.values())
    too_long = [
        (typed, line)
        for typed, text in printed.items()
        for line in text.splitlines()
        if len(line) > 80 and not TO_PASTE.search(line)
    ]
    assert too_long == []


def test_no_command_is_left_out():
    names = {
        f"{name} {inner}".strip()
        for name, command in main.commands.items()
        for inner in getattr(command, "commands", [""])
    }
    run = {name for name in names if any(f"{line} ".startswith(f"{name} ") for line in COMMANDS)}
    assert names - run == OTHERS


def test_evidence_says_what_it_counts(printed):
    said = " ".join(printed["findings list --verbose"].split())
    assert re.search(r"1 of 1 other host .* shows it too; 0 of 2 hosts on other builds show", said)
