import os

import pytest

from apufleet_agent.simulation import GIB, SimulatedHost
from apufleet_agent.telemetry import clients, descriptors
from apufleet_agent.telemetry.clients import OTHERS, EngineTime, Process
from apufleet_agent.telemetry.fdinfo import DrmClient
from apufleet_agent.telemetry.sampler import Sampler
from tests.support.scrapes import scrape


@pytest.fixture
def host(tmp_path, monkeypatch):
    monkeypatch.setattr(descriptors, "_LONGEST_INTERVAL", 0)
    return SimulatedHost(tmp_path)


def memory(source):
    return scrape(source).by("apu_client_memory_bytes", "process")


def engine_time(source):
    return scrape(source).by("apu_client_engine_seconds_total", "process")


def test_nothing_is_counted_twice(host):
    host.add_process(1, "systemd", gtt=GIB, client_id=50, gfx=2)
    host.add_process(900, "kwin_wayland", gtt=GIB, client_id=50, gfx=2)
    host.open_file(900, 6, "/dev/dri/card1", (host.root / "proc/900/fdinfo/5").read_text())
    host.add_process(1000, "python", gtt=8 * GIB, vram=GIB, kfd=True)
    host.add_process(1001, "pt_data_worker", gtt=8 * GIB, vram=GIB, client_id=1000)
    host.add_process(1002, "python", gtt=2 * GIB)
    assert memory(host.root) == {"python": 11 * GIB, "kwin_wayland": GIB}
    assert engine_time(host.root) == {"kwin_wayland": 2}


def test_counters_never_fall(host):
    sampler = Sampler(host.root)
    host.add_process(10, "llama-server", compute=100)
    host.add_process(11, "llama-server", compute=20)
    assert engine_time(sampler) == {"llama-server": 120}
    host.remove_process(10)
    host.write("proc/11/fdinfo/5", "")
    assert (engine_time(sampler), memory(sampler)) == ({"llama-server": 120}, {})
    host.add_process(11, "llama-server", compute=19)
    assert engine_time(sampler) == {"llama-server": 120}
    host.add_process(11, "llama-server", compute=25)
    host.add_process(10, "llama-server", client_id=99, compute=1)
    assert engine_time(sampler) == {"llama-server": 126}


def test_names_are_bounded_and_the_totals_kept(host):
    for pid in range(1, 201):
        host.add_process(pid, f"job-{pid}", gtt=pid << 20, gfx=1)
    held, worked = memory(host.root), engine_time(host.root)
    assert len(held) == len(worked) == clients.MAX_NAMES + 1
    assert (sum(held.values()), sum(worked.values())) == (sum(range(201)) << 20, 200)
    assert {"job-200", OTHERS} < held.keys()


def test_a_name_long_gone_gives_up_its_counter():
    def process(number):
        return Process(
            number, f"p{number}", False, {}, [DrmClient("c5", str(number), {}, {"gfx": 1})]
        )

    totals = EngineTime()
    totals.add([process(number) for number in range(clients.MAX_NAMES)], now=0)
    assert ("c5", OTHERS, "gfx") in totals.add([process(100)], now=60)
    names = {name for _, name, _ in totals.add([process(0), process(101)], now=7200)}
    assert {"p0", "p101", OTHERS} < names
    assert len(names) == clients.MAX_NAMES + 1


def test_a_name_is_arbitrary_bytes_and_stays_text(host):
    host.add_process(10, b'a"} 1\n\\\xff{x="', gtt=GIB)
    assert memory(host.root) == {'a"} 1\n\\\\xff{x="': GIB}


def test_a_process_that_opens_the_gpu_later_is_found_without_walking_the_others(host, monkeypatch):
    for pid in range(1, 51):
        host.write(f"proc/{pid}/comm", "bash")
        host.open_file(pid, 0, "/dev/null")
    sampler = Sampler(host.root)
    assert memory(sampler) == {}
    walked, walk = [], descriptors._drm_descriptors
    monkeypatch.setattr(descriptors, "_drm_descriptors", lambda at: walked.append(at) or walk(at))
    host.add_process(25, "blender", gtt=GIB)
    assert memory(sampler) == {"blender": GIB}
    assert walked == [f"{host.root}/proc/25"]


def test_hidden_processes_are_counted_and_kfd_still_gives_their_memory(host, monkeypatch):
    host.add_process(10, "ollama", gtt=20 * GIB, kfd=True)
    host.add_process(11, "firefox", gtt=GIB)
    listdir = os.listdir

    # Root ignores modes, so this refusal has to be made by hand.
    def refusing(path):
        if str(path).endswith("/10/fd"):
            raise PermissionError
        return listdir(path)

    monkeypatch.setattr(os, "listdir", refusing)
    sampler = Sampler(host.root)
    assert memory(sampler) == {"ollama": 20 * GIB, "firefox": GIB}
    assert scrape(sampler).value("apufleet_hidden_processes") == 1
    assert "CAP_SYS_PTRACE" in sampler.blind_spots(sampler.sample())["hidden"]


def test_hidepid_is_noticed(host):
    host.add_process(10, "python")
    (host.root / "proc/self").symlink_to("10")
    assert scrape(host.root).value("apufleet_hidden_processes") == 1
