import signal
import subprocess
import tarfile

import pytest

from apufleet_agent.doctor import evaluation
from apufleet_agent.doctor.capture import anonymous
from apufleet_agent.doctor.host_facts import read_host
from apufleet_agent.runtimes.fingerprints import host_components
from apufleet_agent.simulation import GIB, SimulatedHost
from apufleet_agent.telemetry.sampler import Sampler
from tests.support.fleet import run
from tests.support.programs import BIN
from tests.support.scrapes import scrape
from tests.support.waiting import wait_for


@pytest.fixture
def host(tmp_path):
    host = SimulatedHost(tmp_path / "root")
    host.gpu.set_load(busy=97, celsius=78, watts=118, megahertz=2850)
    host.add_process(100, "llama-server", gtt=24 * GIB, kfd=True)
    host.log(50, "[gfxhub] page fault (src_id:0 ring:24 vmid:8 pasid:1)")
    return host


def test_status_fits_one_screen_whatever_the_clients(fleet, host, light):
    for pid in range(200, 240):
        host.add_process(pid, b"\x1b[2J%d" % pid, gtt=pid << 20)
    collector = fleet.collector()
    agent = fleet.agent("a", collector, root=host.root, python=light)
    collector.cli("submit", "transfer", "--all", "--case", "create", "--now", "--wait")

    def status():
        arguments = ("--root", host.root, "--state-dir", agent.state_dir)
        return run("apufleet-agent", "status", *arguments, env={"COLUMNS": "80"}).stdout

    text = status()
    for expected in (
        "GPU 97 %",
        "package 118 W",
        "llama-server 24 GiB, ROCm",
        "page fault since boot",
    ):
        assert expected in text
    assert f"connected to {collector.address}" in text
    assert "transfer pass" in text
    assert "\x1b" not in text
    assert len(text.splitlines()) <= 24
    assert max(map(len, text.splitlines())) <= 80
    agent.kill()
    assert "connected to" not in status()


def test_watch_follows_the_host_and_shows_throttling(host, tmp_path):
    command = [BIN / "apufleet-agent", "status", "--watch", "--root", host.root]
    output = tmp_path / "screens"
    with output.open("w") as file, subprocess.Popen(command, stdout=file) as watch:
        try:
            wait_for(lambda: "GPU 97 %" in output.read_text(), "a first screen")
            host.gpu.set_load(busy=50, celsius=99, watts=90, megahertz=2000, thermal_ticks=500)
            wait_for(lambda: "by GPU temperature" in output.read_text(), "throttling")
        finally:
            watch.send_signal(signal.SIGINT)
    assert watch.returncode == 130


def test_status_on_a_host_with_no_gpu_says_so(tmp_path):
    done = run("apufleet-agent", "status", "--root", tmp_path, "--state-dir", tmp_path)
    assert (done.returncode, "no amdgpu device" in done.stdout) == (0, True)


def captured(host, tmp_path, **options):
    path = tmp_path / "report.tar.gz"
    done = run("apufleet-agent", "capture", path, "--root", host.root, **options)
    assert done.returncode == 0, done.stderr
    subprocess.run(["tar", "xf", path, "-C", tmp_path], check=True)
    return tmp_path / "apufleet-capture"


def test_a_capture_replays_the_same_metrics_and_fingerprint(host, tmp_path):
    host.add_process(200, "firefox", gtt=GIB, gfx=3)
    host.add_gpu(card=2, bus=3).write("mem_info_vram_vendor", "samsung")
    replay = captured(host, tmp_path)
    assert scrape(replay).text == scrape(host.root).text
    assert host_components(replay) == host_components(host.root)


def test_a_capture_names_nobody(host, tmp_path):
    host.write("proc/sys/kernel/hostname", "wombat.example.org")
    host.write("proc/sys/kernel/osrelease", "6.18.9-wombat")
    host.write("proc/cmdline", "root=UUID=5ec2e7 ip=::::wombat amdgpu.cwsr_enable=0")
    host.write("sys/class/dmi/id/product_serial", "5ec2e7")
    node = "sys/class/kfd/kfd/topology/nodes/2/properties"
    host.write(node, (host.root / node).read_text() + "unique_id 777001777")
    host.add_process(200, "quokka-train", gtt=GIB)
    fdinfo = (host.root / "proc/200/fdinfo/5").read_text()
    host.write("proc/200/fdinfo/5", fdinfo + "drm-client-name:\t5ec2e7")
    host.write("proc/300/comm", "diary")
    host.open_file(300, 3, "/home/quokka/diary.txt")
    host.log(50.001, " Process quokka-train pid 200 thread quokka-train pid 200")
    with (host.root / "dev/kmsg").open("a") as kmsg:
        kmsg.write("6,90,60000000,-;usb 1-1: SerialNumber: 5ec2e7\n")
    replay = captured(host, tmp_path, env={"LOGNAME": "quokka"})
    everything = b"".join(path.read_bytes() for path in replay.rglob("*") if path.is_file())
    for secret in (b"wombat", b"quokka", b"5ec2e7", b"777001777", b"diary"):
        assert secret not in everything
    assert b"redacted-train" in everything
    assert "amdgpu.cwsr_enable=0" in (replay / "proc/cmdline").read_text()
    with tarfile.open(tmp_path / "report.tar.gz") as tar:
        assert {(member.uname, member.uid) for member in tar} == {("", 0)}


def test_this_very_host_can_be_captured(tmp_path):
    assert run("apufleet-agent", "capture", tmp_path / "here.tar.gz").returncode == 0
    with tarfile.open(tmp_path / "here.tar.gz") as tar:
        assert "apufleet-capture/proc/meminfo" in tar.getnames()


def test_a_replay_shows_the_doctor_what_the_host_did(host, tmp_path):
    host.write("etc/vulkan/icd.d/amd_icd64.json", "{}")
    host.write("proc/100/environ", b"HF_TOKEN=5ec2e7\0HSA_OVERRIDE_GFX_VERSION=11.0.0\0")
    # As with hidepid: the reader's own entry is there, and pid 1 is not.
    (host.root / "proc/self").symlink_to("100")
    host.gpu.set_memory(vram=0, gtt=60 * GIB)
    replay = captured(host, tmp_path)
    live, replayed = (evaluation.on_host(read_host(Sampler(root))) for root in (host.root, replay))
    assert {finding.id for finding in live.findings} == {"amdvlk", "client-override"}
    assert "ownerless-gtt" in live.unknown
    assert (replayed.findings, replayed.unknown) == (live.findings, live.unknown)
    assert b"5ec2e7" not in (replay / "proc/100/environ").read_bytes()


def test_names_are_found_cut_short_and_in_other_lines():
    kmsg = b"3,1,1,-;amdgpu: stats for proc alice-x(12) task alice2(12)\n"
    kmsg += b"3,2,2,-;amdgpu: Process x pid 1 thread christophe:cs0 pid 2\n"
    found = {"dev/kmsg": kmsg, "proc/1/comm": b"train-christoph\n"}
    everything = b"".join(anonymous(found, ["alice", "christopher"]).values())
    assert (everything.count(b"redacted"), b"alice" in everything) == (4, False)


def test_a_capture_does_not_overwrite_a_file(host, tmp_path):
    (path := tmp_path / "notes").write_text("mine")
    done = run("apufleet-agent", "capture", path, "--root", host.root)
    assert (done.returncode, path.read_text()) == (2, "mine")
