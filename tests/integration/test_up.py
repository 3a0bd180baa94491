"""`apufleet up`, with its real processes."""

import contextlib
import os
import re
import shutil
import signal
import socket
import socketserver
import subprocess
import threading
import urllib.error
import urllib.request
from wsgiref.simple_server import WSGIServer, make_server

import pytest

from apufleet import Client
from apufleet.v1.finding_pb2 import FINDING_KIND_REGRESSION
from apufleet.verdicts import FINAL_STATES
from apufleet_agent.simulation import SimulatedHost
from apufleet_cli.up.preparation import prepare
from apufleet_cli.up.settings import Settings
from tests.support.browser import chromium
from tests.support.fleet import Agent, Collector, run
from tests.support.light_runtime import LightPython
from tests.support.planted_llama import llama_folder
from tests.support.processes import descendants, is_running
from tests.support.receivers import SECRET
from tests.support.up import Home
from tests.support.waiting import wait_for

# Each product sleeps, which is steady however busy the test machine is.
SLOWED = """
pause = 0.06 if os.path.exists(f"{HERE}/gate") else 0.015
before("mm", lambda: time.sleep(pause))
from apufleet_checks.cases import Case
light = sys.modules["apufleet_checks.benchmarks.matmul"]
light.cases = lambda plan: [Case("fp32/32", torch._product(32), brief=True)]
"""


@pytest.fixture
def home(tmp_path, monkeypatch):
    yield (home := Home(tmp_path, monkeypatch))
    home.close()


def get(url, **headers):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(urllib.request.Request(url, headers=headers), timeout=30) as response:
            return response.status
    except urllib.error.HTTPError as error:
        return error.code


def command_lines(pid):
    found = {}
    for each in (pid, *descendants(pid)):
        if is_running(each):
            found[each] = subprocess.getoutput(f"cat /proc/{each}/cmdline")
    return found


def daemon(up, module):
    lines = command_lines(up.process.pid).items()
    return next(pid for pid, line in lines if f"{module}\0serve" in line)


def test_from_the_first_start_to_a_message_and_on_to_a_fleet(home, tmp_path, listen, fleet):
    python, host = LightPython(tmp_path / "python", SLOWED), SimulatedHost(tmp_path / "root")
    config, hook = tmp_path / "box.toml", listen()
    config.write_text(f'root = "{host.root}"\nworker_priority = "usual"\nidle.aftermath = "0"')
    runtime = ["--python", python, "--device", "cpu", "--settle", "0", "--config", config]
    with socket.create_server(("127.0.0.1", taken := home.settings["ports"][1])):
        up = home.start(*runtime, "--name", "halo", "--notify", hook.url)
        link = up.link
    assert f":{taken}/" not in link
    assert re.search(rf"torch +torch on the CPU, from {python}\n", up.output)
    up.wait_for("1 host: 1 healthy")

    again = home.up()
    assert (again.returncode, link in again.stdout) == (0, True)
    assert "Nothing was changed" in home.up("--forget", "notify").stderr
    assert run("apufleet", "status").returncode == 0
    assert "agent" not in (health := run("apufleet-agent", "health")).stdout
    assert health.returncode in (0, 1)
    check_the_page_is_only_ours(link)

    # An update on the first day.
    with Client() as client:
        wait_for(lambda: client.coverage().judged, "a baseline, with no night in between")
        wait_for(lambda: all(job.state in FINAL_STATES for job in client.jobs()), "the jobs")
        python.open_gate()
        host.write("proc/sys/kernel/osrelease", "6.19.1-simulated")
        [finding] = wait_for(lambda: list(client.findings()), "the finding")
        assert finding.kind == FINDING_KIND_REGRESSION
        assert "6.19.1-simulated" in finding.cause.summary
        assert run("apufleet", "notify", "test").returncode == 0
        client.pause_schedule("nightly")
        client.remove_schedule("after-changes")
    assert hook.got
    shown = [up.output, *command_lines(up.process.pid).values()]
    files = (path for path in home.state.rglob("*") if path.is_file())
    assert SECRET not in "".join(shown)
    assert {
        (f.name, f.stat().st_mode & 0o777) for f in files if SECRET.encode() in f.read_bytes()
    } == {
        ("settings.json", 0o600),
        ("collector.toml", 0o600),
    }

    children = descendants(up.process.pid)
    up.stop(signal.SIGKILL)
    up = home.start()
    assert up.link == link
    assert not any(map(is_running, children))
    assert re.search(r"idle\n +nightly +paused\nMessages go to 1 receiver", up.output)

    os.kill(daemon(up, "apufleet_collector"), signal.SIGKILL)
    up.wait_for("Starting again, since the collector exited with status -9")
    wait_for(lambda: (home.state / "up/running.json").exists(), "the restart")
    children = descendants(up.process.pid)
    assert up.stop(signal.SIGINT) == 0
    assert not any(map(is_running, children))
    assert "Traceback" not in up.output

    # As the guide has it.
    (home.state / "up/collector").rename(home.state / "collector")
    collector = Collector(tmp_path / "grown", ["--config", home.state / "up/collector.toml"])
    agent = Agent(tmp_path / "grown-agent", ["--name", "halo", "--name-by-kind", *runtime])
    collector.secure, collector.state_dir = True, home.state / "collector"
    for each in (collector, agent):
        # Each takes its usual directory.
        del each.arguments[-2:]
        fleet.daemons.append(each)
    collector.start()
    agent.start("--collector", collector.address)
    agent.wait_for_log("connected to")
    with Client(collector.address) as client:
        assert [each.id for each in client.findings()] == [finding.id]
        (python.directory / "gate").unlink()
        client.submit("matmul", hosts="halo")
        wait_for(lambda: not list(client.findings()), "the old baseline to be met again")
        assert client.test_receivers().tests[0].delivered


def check_the_page_is_only_ours(link):
    paths = [link + path for path in ("", "static/style.css", "metrics", "sd", "hosts/halo")]
    assert [get(url) for url in paths] == [200] * 5
    assert get(link, Host="rebound.example") == 403
    assert get(link, Origin="http://other.example") == 403
    assert get(link, Authorization="Bearer nonsense") == 401
    if os.geteuid() == 0 and shutil.which("curl"):
        curl = ["curl", "--noproxy", "*", "-so", "/dev/null", "-w", "%{http_code}"]
        as_nobody = {"user": 65534, "capture_output": True, "text": True}
        assert {subprocess.run([*curl, url], **as_nobody).stdout for url in paths} == {"403"}
        with Client() as client:
            curl += ["-H", f"Authorization: Bearer {client.create_token('viewer').secret}"]
        assert subprocess.run([*curl, link], **as_nobody).stdout == "200"


def test_a_browser_opens_the_local_page_from_a_link_but_not_for_another_site(fleet):
    collector = fleet.collector("--local-page", secure=True)
    site = f"""
        <script src="{collector.url}/static/refresh.js" onerror="document.title = 'refused'">
        </script><a href="{collector.url}/findings">link</a>"""
    with serving(site) as other, chromium() as browser:
        browser.get(other)
        assert browser.title == "refused"
        browser.get_log("browser")
        browser.find_element("tag name", "a").click()
        wait_for(lambda: browser.title == "Findings · apufleet", "the page")
        assert browser.execute_script("return load().then((got) => Boolean(got.fresh))")
        assert (browser.get_cookies(), browser.get_log("browser")) == ([], [])


@contextlib.contextmanager
def serving(page):
    def app(_, respond):
        respond("200 OK", [("Content-Type", "text/html")])
        return [f'<link rel="icon" href="data:,">{page}'.encode()]

    class Server(socketserver.ThreadingMixIn, WSGIServer):
        daemon_threads = True

    with make_server("127.0.0.1", 0, app, Server) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def test_the_owner_hears_of_a_closed_kernel_log_and_a_stack_that_hangs_gets_no_test(home, tmp_path):
    host = SimulatedHost(tmp_path / "root")
    (config := tmp_path / "box.toml").write_text(f'root = "{host.root}"')
    wanted = Settings(python=str(LightPython(tmp_path / "python")), config=str(config))
    assert (well := prepare(wanted, wanted)).may_test_now
    assert "GPU" not in "".join(well.advice)

    host.gpu.write("fw_version/mes_fw_version", "0x00000083")
    (host.root / "dev/kmsg").unlink()
    host.write("proc/sys/kernel/dmesg_restrict", 1)
    assert not (sick := prepare(wanted, wanted)).may_test_now
    assert re.search("MES firmware 0x83.*GPU resets will not be seen", "".join(sick.advice))


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["--llama-cpp", "/nowhere"], 2, "--llama-cpp: /nowhere has no llama-server"),
        (["--install", "--notify", f"nonsense://{SECRET}"], 2, "URL number 1 is not one"),
        (["--install"], 3, "cannot reach a systemd user manager, so nothing was changed"),
    ],
)
def test_a_refusal_leaves_nothing_behind(home, arguments, status, words):
    before = home.settings
    refused = home.up(*arguments)
    assert (refused.returncode, words in refused.stderr) == (status, True), refused.stderr
    assert SECRET not in refused.stderr
    assert home.settings == before
    assert not list(home.directory.rglob("*.service"))


@pytest.mark.slow
def test_it_finds_llama_cpp_by_itself_and_goes_on_after_a_rename(home):
    path = f"{llama_folder()}:/usr/bin:/bin"
    up = home.start("--name", "halo", "--device", "cpu", PATH=path)
    up.wait_for(r"llama.cpp on the CPU(?s:.*)only: ")
    assert run("apufleet", "rename", "halo", "box").returncode == 0
    assert "Watching box" in home.up().stdout
    assert up.stop() == 0
    home.start().wait_for("Watching box")
    assert home.settings["name"] == "box"
