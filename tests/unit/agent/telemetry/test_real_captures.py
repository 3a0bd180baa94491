"""The parsers against data from real machines, and the values that their owners published."""

import shutil
import struct

import pytest

from apufleet_agent.simulation import SimulatedHost
from apufleet_agent.telemetry.fdinfo import parse_fdinfo
from apufleet_agent.telemetry.gpu_metrics import parse_gpu_metrics
from apufleet_agent.telemetry.gpus import find_gpus
from apufleet_agent.telemetry.memory import parse_meminfo
from apufleet_agent.telemetry.sensors import Quantity as Q
from apufleet_agent.telemetry.sensors import Sensors
from tests.support.published import capture, capture_json
from tests.support.scrapes import scrape

KIB = 1024
CLOCKS = {
    "gfx": "gfxclk",
    "soc": "socclk",
    "vpe": "vpeclk",
    "npu": "ipuclk",
    "fabric": "fclk",
    "video": "vclk",
    "memory": "uclk",
    "npu_controller": "mpipu",
}


def sensors(name):
    return Sensors(parse_gpu_metrics(capture(f"gpu_metrics/{name}.bin").read_bytes()).readings)


def packed(version, fields):
    """A table made with the C compiler's offsets, which the parser does not share."""
    layout = capture_json("gpu_metrics/layouts.computed.json")[version]["fields"]
    data = bytearray(b"\xff" * 264)
    data[:4] = struct.pack("<HBB", len(data), int(version[1]), int(version[3]))
    for name, value in fields.items():
        values = value if isinstance(value, list) else [value]
        code = {16: "H", 32: "I", 64: "Q"}[layout[name]["bits"]]
        struct.pack_into(f"<{len(values)}{code}", data, layout[name]["offset"], *values)
    return bytes(data)


def expect_v3(found, raw):
    def named(quantity, **parts):
        assert found.parts(quantity) == pytest.approx(parts)

    def numbered(quantity, name, scale):
        named(quantity, **{str(at): value * scale for at, value in enumerate(raw[name])})

    named(Q.TEMPERATURE, gfx=raw["temperature_gfx"] / 100, soc=raw["temperature_soc"] / 100)
    named(Q.CORE_TEMPERATURE)
    activity = raw["average_gfx_activity"] / 100, raw["average_vcn_activity"] / 1e4
    named(Q.ACTIVITY, gfx=activity[0], video=activity[1])
    powers = {"socket": "socket", "gfx": "gfx", "npu": "ipu", "cores": "all_core"}
    named(Q.POWER, **{part: raw[f"average_{name}_power"] / 1e3 for part, name in powers.items()})
    named(Q.CLOCK, **{part: raw[f"average_{c}_frequency"] * 1e6 for part, c in CLOCKS.items()})
    limits = raw["current_gfx_maxfreq"] * 1e6, raw["current_core_maxfreq"] * 1e6
    named(Q.CLOCK_LIMIT, gfx=limits[0], cores=limits[1])
    for quantity, name in ((Q.DRAM_TRAFFIC, "dram"), (Q.NPU_TRAFFIC, "ipu")):
        named(quantity, **{way: raw[f"average_{name}_{way}s"] * 1e6 for way in ("read", "write")})
    prefix = "throttle_residency_"
    named(Q.THROTTLE, **{key[len(prefix) :]: raw[key] for key in raw if key.startswith(prefix)})
    numbered(Q.NPU_ACTIVITY, "average_ipu_activity", 0.01)
    numbered(Q.CORE_ACTIVITY, "average_core_c0_activity", 0.01)
    numbered(Q.CORE_POWER, "average_core_power", 1e-3)
    numbered(Q.CORE_CLOCK, "current_coreclk", 1e6)


def test_strix_halo_in_full():
    raw = capture_json("gpu_metrics/v3_0_strix_halo_busy100.published.json")["raw_fields"]
    expect_v3(sensors("v3_0_strix_halo_busy100"), raw)
    idle = capture_json("gpu_metrics/v3_0_strix_halo_idle.decoded.json")
    expect_v3(sensors("v3_0_strix_halo_idle"), idle)


def test_the_fields_that_are_zero_in_every_capture():
    raw = capture_json("gpu_metrics/v3_0_strix_halo_busy100.published.json")["raw_fields"] | {
        "average_vcn_activity": 2550,
        "average_ipu_activity": [11, 12, 13, 14, 15, 16, 17, 18],
        "average_ipu_reads": 21,
        "average_ipu_writes": 22,
        "average_ipu_power": 2300,
        "average_ipuclk_frequency": 1810,
        "average_mpipu_frequency": 1267,
        "average_vclk_frequency": 801,
        "throttle_residency_prochot": 31,
        "throttle_residency_thm_soc": 32,
    }
    expect_v3(Sensors(parse_gpu_metrics(packed("v3_0", raw)).readings), raw)


def test_strix_halo_under_load():
    published = capture_json("gpu_metrics/v3_0_strix_halo_loaded.values_only.json")
    raw = {
        "temperature_gfx": round(published["temp_gfx_c"] * 100),
        "average_dram_reads": published["dram_reads"],
        **{f"throttle_residency_{name}": ticks for name, ticks in published["throttle"].items()},
    }
    found = Sensors(parse_gpu_metrics(packed("v3_0", raw)).readings)
    assert found.temperature == published["temp_gfx_c"]
    assert found.parts(Q.DRAM_TRAFFIC) == {"read": published["dram_reads"] * 1e6}
    assert found.parts(Q.THROTTLE) == published["throttle"]


def test_the_table_is_preferred_to_hwmons_misplaced_fraction(tmp_path):
    published = capture_json("gpu_metrics/v3_0_strix_halo_busy100.published.json")
    gpu = SimulatedHost(tmp_path).gpu
    gpu.write("gpu_metrics", capture("gpu_metrics/v3_0_strix_halo_busy100.bin").read_bytes())
    gpu.write("hwmon/hwmon4/power1_average", published["hwmon_power1_average_uw_same_ms"])
    assert scrape(tmp_path).value("apu_socket_power_watts") == 42.111


def test_strix_point_has_ten_cores_and_a_skin_sensor():
    published = capture_json("gpu_metrics/v3_0_strix_point.published.json")
    found = sensors("v3_0_strix_point")
    power = found.parts(Q.POWER)
    assert {"apu": power["socket"], "core": power["cores"], "gfx": power["gfx"]} == (
        published["power_w"]
    )
    for sensor, celsius in published["temp_c_truncated"].items():
        assert int(found.parts(Q.TEMPERATURE)[sensor]) == celsius
    assert len(found.parts(Q.CORE_CLOCK)) == len(found.parts(Q.CORE_TEMPERATURE)) == 10


def test_an_older_apu_gives_only_what_is_certain():
    published = capture_json("gpu_metrics/v2_2_mangohud_apu.published.json")
    found = sensors("v2_2_mangohud_apu")
    assert int(found.temperature) == published["gpu_temp_c"]
    assert int(found.parts(Q.TEMPERATURE)["soc"]) == published["soc_temp_c"]
    assert int(max(found.parts(Q.CORE_TEMPERATURE).values())) == published["max_core_temp_c"]
    assert found.clock == published["current_gfxclk_mhz"] * 1e6
    assert found.parts(Q.CLOCK)["memory"] == published["current_uclk_mhz"] * 1e6
    assert (found.busy, found.parts(Q.POWER)) == (None, {})


def test_phoenix_fills_only_its_average_clocks():
    found = sensors("v2_1_phoenix")
    assert (found.clock, found.temperature, found.busy) == (800e6, 25, None)
    assert "l3_1" not in found.parts(Q.TEMPERATURE)


@pytest.mark.parametrize("version", ["v2_3", "v2_4"])
def test_later_v2_tables(version):
    table = parse_gpu_metrics(packed(version, {"temperature_gfx": 5150, "current_gfxclk": 1600}))
    assert table.readings == {(Q.TEMPERATURE, "gfx"): 51.5, (Q.CLOCK, "gfx"): 1.6e9}


def test_a_discrete_card_against_its_published_values():
    published = capture_json("gpu_metrics/v1_3_mangohud_dgpu.published.json")
    found = sensors("v1_3_mangohud_dgpu")
    assert found.busy == published["gpu_load_percent"] / 100
    assert (found.socket_power, found.temperature) == (33, published["edge_temp_c"])
    assert found.clock == published["current_gfxclk_mhz"] * 1e6
    assert found.parts(Q.CLOCK)["memory"] == published["current_uclk_mhz"] * 1e6


@pytest.mark.parametrize("card", ["rx6900xt_padded4096", "rx7600s", "rx7800xt", "rx9070"])
def test_other_discrete_cards(card):
    raw, found = capture_json(f"gpu_metrics/v1_3_{card}.decoded.json"), sensors(f"v1_3_{card}")
    assert found.temperature == raw["temperature_edge"]
    assert found.parts(Q.TEMPERATURE).get("vr_gfx") == (raw["temperature_vrgfx"] or None)
    assert found.busy == raw["average_gfx_activity"] / 100
    assert found.socket_power == raw["average_socket_power"]
    assert not found.parts(Q.THROTTLE)


def test_a_real_strix_point_tree(tmp_path):
    shutil.copytree(capture("sysfs/strix_point/card1"), tmp_path / "sys/class/drm/card1")
    shutil.copytree(capture("sysfs/strix_point/kfd"), tmp_path / "sys/class/kfd/kfd")
    found = scrape(tmp_path)
    assert found.value("apu_info", gfx_target="gfx1150", pci="0000:c1:00.0") == 1
    assert found.value("apu_kfd_info", compute_units="12", wave_size="32") == 1
    assert found.value("apu_socket_power_watts") == 9.839
    assert found.value("apu_rocm_memory_bytes") == found.value("apu_gtt_limit_bytes")
    assert found.value("apu_memory_carve_out_bytes") == 512 << 20
    assert len(found.all("apu_firmware_info")) == 12


def test_a_real_discrete_tree_has_no_pool(tmp_path):
    SimulatedHost(tmp_path).gpu.remove()
    shutil.copytree(capture("sysfs/rx9070/card1"), tmp_path / "sys/class/drm/card1")
    found = scrape(tmp_path)
    assert found.value("apu_socket_power_watts") == 49
    assert found.value("apu_temperature_celsius", sensor="hotspot")
    assert not found.all("apu_memory_pool_bytes") + found.all("apu_memory_carve_out_bytes")


def test_strix_halos_kfd_location_matches_its_pci_address(tmp_path):
    host = SimulatedHost(tmp_path)
    host.gpu.remove()
    host.add_gpu(card=0, bus=0xC2)
    excerpts = [capture(f"kfd/strix_halo_{name}_excerpt.txt") for name in ("ids", "cwsr")]
    text = "simd_count 80\n" + "".join(path.read_text() for path in excerpts)
    host.write("sys/class/kfd/kfd/topology/nodes/1/properties", text)
    (gpu,) = find_gpus(tmp_path)
    assert (gpu.kfd["device_id"], gpu.kfd["cwsr_size"]) == (0x1586, 19185664)


@pytest.mark.parametrize(
    ("name", "vram", "gtt", "engine", "nanoseconds"),
    [
        ("strix_halo_llama_server.fdinfo", 29971892, 395148, "compute", 25285118630),
        ("strix_halo_sd_server.fdinfo", 6789560, 133544, "compute", 1597808541473),
        ("old_format_2024.txt", 2068, 8192, "gfx", 107322799),
    ],
)
def test_fdinfo(name, vram, gtt, engine, nanoseconds):
    client = parse_fdinfo(capture(f"fdinfo/{name}").read_text())
    assert client.memory == {"vram": vram * KIB, "gtt": gtt * KIB}
    assert client.engines[engine] == nanoseconds


def test_a_model_held_in_gtt():
    head = "drm-driver:\tamdgpu\ndrm-pdev:\t0000:c1:00.0\ndrm-client-id:\t1\n"
    client = parse_fdinfo(head + capture("fdinfo/strix_point_ollama_excerpt.txt").read_text())
    assert client.memory == {"gtt": 25258000 * KIB, "vram": 5348 * KIB}


def test_meminfo_with_the_reclaimable_pool():
    found = parse_meminfo(capture("meminfo/kernel_7.1.1_gpu_fields_excerpt.txt").read_text())
    assert (found.total, found.gpu_reclaimable) == (63411580 * KIB, 24407784 * KIB)
