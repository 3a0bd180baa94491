"""Running servers as runtimes: their config, their stack, and whose work is whose."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest

from apufleet.errors import InvalidInput
from apufleet_agent.config.runtimes import Flags, load_runtimes, parse_ollama, parse_server
from apufleet_agent.idleness.borrowing import Borrowing
from apufleet_agent.idleness.observations import Client, Observation
from apufleet_agent.idleness.states import Judgement, advance
from apufleet_agent.idleness.thresholds import Thresholds
from apufleet_agent.runtimes import server_stack
from apufleet_agent.service_probes import users
from apufleet_agent.telemetry.connections import Connection
from apufleet_checks.llm.servers.own_traffic import SEED, TRAFFIC_CLASS


@pytest.mark.parametrize(
    ("parse", "typed", "url"),
    [
        (parse_ollama, "localhost", "http://localhost:11434"),
        (parse_ollama, "http://127.0.0.1:11500/api/", "http://127.0.0.1:11500"),
        (parse_ollama, "0.0.0.0:11434/api/generate", "http://127.0.0.1:11434"),
        (parse_server, "http://localhost:8080/v1/chat/completions", "http://localhost:8080"),
        (parse_server, "[::1]", "http://[::1]:8080"),
        (parse_server, "LocalHost:8000/v1/", "http://localhost:8000"),
        (parse_server, "localhost:8000/api/v1", "http://localhost:8000/api"),
    ],
)
def test_urls_as_people_type_them(parse, typed, url):
    assert parse(typed) == url


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ({"server": "example.invalid:8080"}, "must name this host"),
        ({"server": "localhost:8080?key=sesame"}, "use token_file"),
        ({"server": "localhost", "ollama": "localhost"}, "has both ollama and server"),
        ({"ollama": "localhost", "env": {"A": "1"}}, "has both ollama and env"),
        ({"python": "python3", "token_file": "key"}, "token_file is for a running server"),
    ],
)
def test_bad_tables(tmp_path, table, words):
    with pytest.raises(InvalidInput, match=words) as raised:
        load_runtimes((tmp_path / "agent.toml", {"runtimes": {"chat": table}}), Flags())
    assert "sesame" not in str(raised.value)


def test_options_name_runtimes_and_keep_the_rest_of_a_table(tmp_path):
    tables = {"runtimes": {"default": {"ollama": "localhost", "model": "qwen3"}}}
    flags = Flags(ollama="http://localhost:1", server="http://localhost:2")
    runtimes = load_runtimes((tmp_path / "agent.toml", tables), flags)
    found = {name: (each.provides, each.source, each.model) for name, each in runtimes.items()}
    assert found == {
        "default": ("ollama", "http://localhost:1", "qwen3"),
        "server": ("server", "http://localhost:2", ""),
    }


def test_the_stack_is_what_the_server_has_mapped_even_after_an_upgrade(tmp_path):
    mesa, hip = tmp_path / "libvulkan_radeon.so", tmp_path / "libamdhip64.so.7.2.70203"
    mesa.write_bytes(b"\0Mesa 26.1.6-1\0")
    hip.write_bytes(b"\0")
    code = (
        "import mmap, sys\n"
        "files = [open(path, 'r+b') for path in sys.argv[1:]]\n"
        "maps = [mmap.mmap(file.fileno(), 0) for file in files]\n"
        "print(flush=True); input()"
    )
    env, pipe = {"HSA_ENABLE_SDMA": "0", "LLAMA_API_KEY": "sesame"}, subprocess.PIPE
    command = [sys.executable, "-IS", "-c", code, mesa, hip]
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=env) as server:
        server.stdout.readline()
        before = server_stack._examine(server.pid, is_ollama=False)
        mesa.unlink()
        mesa.write_bytes(b"\0Mesa 26.2.3\0")
        assert server_stack._examine(server.pid, is_ollama=False) == before
        server.communicate(b"\n")
    assert before.components == {
        "mesa": "26.1.6-1",
        "hip": "7.2",
        "rocm": "7.2.3",
        "env.HSA_ENABLE_SDMA": "0",
    }
    assert before.uses_gpu is None


@pytest.mark.parametrize(
    ("sent_ago", "received_ago", "ours", "counts"),
    [
        pytest.param(None, 0.6, False, True, id="waiting"),
        pytest.param(30, 0.6, False, True, id="waiting on a connection that was kept"),
        pytest.param(0.02, 3, False, True, id="streaming"),
        pytest.param(None, 0.6, True, False, id="ours"),
        pytest.param(2.99, 3, False, False, id="a health check"),
        pytest.param(None, None, False, False, id="opened ahead"),
        pytest.param(0.02, 600, False, False, id="a feed of events"),
    ],
)
def test_connections(sent_ago, received_ago, ours, counts):
    server_end = Connection(8080, 50000, 0, sent_ago, received_ago)
    client_end = Connection(50000, 8080, TRAFFIC_CLASS * ours, received_ago, sent_ago)
    assert bool(users.slow_requests([server_end, client_end], 8080, within=60)) == counts


def test_slots():
    def slot(task, seed, running):
        return {"id_task": task, "is_processing": running, "params": {"seed": seed}}

    slots = [{"is_processing": False}, slot(1, SEED, True), slot(2, 7, True), slot(3, 7, False)]
    assert users.in_slots(slots) == (1, {"2", "3"})


def test_a_borrowed_servers_cpu_time_is_counted_from_the_start_of_the_job():
    borrowing, before = Borrowing(os.getpid(), only_new=True), os.times()
    assert borrowing.update([])[0] == 0
    subprocess.run([sys.executable, "-IS", "-c", "sum(range(5_000_000))"], check=True)
    used = sum(os.times()[:4]) - sum(before[:4])
    assert borrowing.update([])[0] / os.sysconf("SC_CLK_TCK") == pytest.approx(used, abs=0.04)


@pytest.mark.parametrize("borrowed", [True, False])
def test_a_servers_work_for_us_never_makes_the_host_busy(borrowed):
    judgement, limits, reasons = Judgement(), replace(Thresholds(), settle=0), set()
    for tenth in range(120):
        work, in_job = min(max(tenth - 20, 0), 20), 20 <= tenth <= 40
        server = Client("ollama", True, work << 28, {"compute": work / 10}, work / 10, work << 20)
        now = Observation(tenth / 10, None, clients={1: server, **({2: server} if work else {})})
        now = replace(now, own_job=in_job, own_gpu=in_job)
        now = replace(now, borrowed={1, 2}) if in_job and borrowed else now
        reasons.add((judgement := advance(judgement, now, limits)).intrusion)
    assert (reasons == {""}) == borrowed
