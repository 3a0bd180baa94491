"""`apufleet-agent hold`, as real processes, against the agent's side of the holds."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest

from apufleet_agent.holds import holder
from apufleet_agent.holds.files import MAX_ENTRIES, WORKER_LOCK, Holds, is_locked
from tests.support.programs import BIN, program
from tests.support.waiting import wait_for


@pytest.fixture
def state():
    # Other users cannot enter pytest's directories.
    with tempfile.TemporaryDirectory() as directory:
        yield Path(directory)


@pytest.fixture
def agent(state):
    yield (holds := Holds(state))
    holds.close()


@pytest.fixture
def start(state):
    started = []

    def start(*arguments, before=()):
        command = [*before, BIN / "apufleet-agent", "hold", "--state-dir", state, *arguments]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        started.append(subprocess.Popen(command, text=True, umask=0o077, **pipes))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def hold(start):
    def hold(*arguments, **how):
        process = start(*arguments, **how)
        output = "".join(process.communicate(timeout=60))
        assert "Traceback" not in output
        return process.returncode, output

    return hold


def test_a_command_starts_only_once_the_worker_is_gone(agent, start, state):
    assert agent.begin_work()
    process = start("--", "sh", "-c", f"test -e {state}/gone && echo ran; read line; exit 7")
    (seen,) = wait_for(agent.active)
    assert seen.description.endswith(" holds it for sh")
    (state / "gone").touch()
    agent.end_work()
    assert process.stdout.readline() == "ran\n"
    assert agent.active() == [seen]
    assert not agent.begin_work()
    assert process.communicate("\n") == ("", "")
    assert process.returncode == 7
    wait_for(agent.begin_work)
    assert not list((state / "holds").iterdir())


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL, signal.SIGPIPE])
def test_a_hold_ends_with_its_command_and_not_its_children(agent, start, number):
    process = start("--", "sh", "-c", "exec 3<&0; cat <&3 & echo ran; wait")
    assert process.stdout.readline() == "ran\n"
    assert agent.active()
    process.send_signal(number)
    assert process.wait() == -number
    wait_for(lambda: not agent.active())


def test_named_holds_overlap_extend_and_outlast_the_agent(state, hold):
    status, output = hold("ci", "--for", "1h")
    assert status == 0
    assert "no agent is taking jobs" in output
    agent = Holds(state)
    assert "no agent" not in hold("ci", "--for", "2h")[1]
    holder.hold_for(state, "ci", 60, 1)
    holder.hold_for(state, "slurm", 60, 1)
    ci, _ = agent.active()
    assert ci.until > time.time() + 3700
    assert ci.description in hold()[1]
    assert hold("--release", "ci") == (0, "Released ci.\n")
    assert hold("--release", "ci")[0] == 0
    assert not agent.begin_work()
    holder.release(state, "slurm")
    holder.hold_for(state, "brief", 0.05, 1)
    wait_for(agent.begin_work)
    agent.close()


def test_it_gives_up_on_a_worker_that_will_not_die(agent, hold, state):
    assert agent.begin_work()
    status, output = hold("--patience", "0.1s", "--", "touch", state / "ran")
    assert status == 3
    assert "worker is still there" in output
    assert hold("ci", "--for", "1h", "--patience", "0")[0] == 3
    assert not (state / "ran").exists()
    assert not agent.active()


def test_a_dead_agent_keeps_nobody_waiting(state):
    code = "import pathlib, sys; from apufleet_agent.holds.files import Holds\n"
    code += "print(Holds(pathlib.Path(sys.argv[1])).begin_work(), flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, state], **pipes) as process:
        assert process.stdout.readline() == b"True\n"
        assert is_locked(state / WORKER_LOCK)
        process.kill()
    assert holder.hold_for(state, "ci", 60, 0)


def test_work_and_a_hold_never_coincide(agent, state):
    working, done = threading.Event(), threading.Event()

    def work():
        while not done.is_set():
            if agent.begin_work():
                working.set()
                time.sleep(0.001)
                working.clear()
                agent.end_work()
            time.sleep(0.0002)

    (thread := threading.Thread(target=work)).start()
    try:
        for _ in range(50):
            assert working.wait(60)
            holder.hold_for(state, "race", 600, 60)
            assert not working.wait(0.003)
            holder.release(state, "race")
    finally:
        done.set()
        thread.join()


def test_what_else_lies_in_the_directory_is_no_hold(agent, state):
    box, claim = state / "holds", {"name": "a\x1b[2J", "user": "u", "until": time.time() + 600}
    (state / "outside").write_text(json.dumps(claim))
    (box / "link.hold").symlink_to(state / "outside")
    os.mkfifo(box / "fifo.hold")
    (box / "directory.hold").mkdir()
    (box / "bytes.hold").write_bytes(b'{"name": "\xff", "user": "u"}')
    (box / "deep.hold").write_text('{"x":' + "[" * 4000)
    (box / "far.hold").write_text(json.dumps({**claim, "until": 1e300}))
    with (box / "huge.hold").open("w") as file:
        file.truncate(1 << 32)
    assert agent.active() == []
    (box / "real.hold").write_text(json.dumps(claim))
    assert agent.active()[0].description.isprintable()
    (box / "real.hold").unlink()
    for number in range(MAX_ENTRIES):
        (box / str(number)).touch()
    assert "too many" in agent.active()[0].description


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_user_can_hold_but_not_release_ours(agent, hold, state):
    # It may read anything, since the interpreter may lie in root's home. It writes as nobody.
    nobody = [program("setpriv"), "--reuid=65534", "--regid=65534", "--clear-groups"]
    reader = [*nobody, "--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    assert hold("theirs", "--for", "1h", before=reader)[0] == 0
    assert hold("ours", "--for", "1h")[0] == 0
    assert [(each.name, each.uid) for each in agent.active()] == [("ours", 0), ("theirs", 65534)]
    status, output = hold("--release", "ours", before=reader)
    assert (status, "only that user" in output) == (3, True)
    assert hold("--release", "theirs", before=reader) == (0, "Released theirs.\n")
    agent.begin_work()
    reach = f"cat worker.lock watcher.lock holds/*.hold && touch holds/x && ! ls {state}"
    subprocess.run([*nobody, "sh", "-c", f"cd {state} && {reach}"], check=True)


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["make"], 2, "needs a length"),
        (["make", "test"], 2, "hold -- COMMAND"),
        (["../x", "--for", "1h"], 2, "must start with a letter"),
        (["--release"], 2, "needs a name"),
        (["--"], 2, "no command"),
        (["--", "/absent"], 127, "cannot run"),
    ],
)
def test_wrong_usage(hold, arguments, status, cause):
    got, output = hold(*arguments)
    assert (got, cause in output) == (status, True), output


def test_a_label_leaves_out_options():
    assert holder.label(["/usr/bin/make", "test", "TOKEN=hunter2"]) == "make test"
