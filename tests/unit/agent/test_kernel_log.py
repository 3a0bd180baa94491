import contextlib
import errno
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from apufleet_agent.telemetry import incident_kinds, incidents, kmsg
from apufleet_agent.telemetry.kernel_log import KINDS, KernelLog, gpu_records
from tests.support.kernel_logs import (
    GPU,
    PREFIX,
    RESET,
    SMU,
    LogFile,
    culprit,
    fault,
    record,
    timeout,
)

CAPTURES = Path(__file__).resolve().parents[4] / "shared/captures/dmesg"
# Each incident as (kind, pci, process, pid), read off the log.
CAPTURED = {
    "apu_mes_hang": [("mes", GPU, "", 0), ("reset", GPU, "", 0)],
    "apu_ring_timeout_reset": [
        ("coredump", GPU, "", 0),
        ("ring_timeout", GPU, "code", 1048641),
        *[(kind, GPU, "", 0) for kind in ("ring_reset", "ring_reset_failed", "reset", "mes")],
    ],
    "kernel_7.1_page_fault_journal": [("page_fault", "0000:0d:00.0", "kwin_wayland", 1671)],
    "old_style_page_fault": [("page_fault", "0000:0b:00.0", "python", 1796)],
    "smu_no_response_journal": [("smu", "0000:7c:00.0", "", 0)],
    "strix_halo_boot_memory": [],
    "strix_halo_page_fault": [("page_fault", GPU, "python", 2792)],
}
EXAMPLES = {
    "ring_timeout": "[drm:amdgpu_job_timedout [amdgpu]] *ERROR* ring a timeout, but soft recovered",
    "ring_reset": f"{PREFIX}Starting comp_1.1.0 ring reset",
    "ring_reset_failed": f"amdgpu {GPU}: Ring sdma0 reset failed",
    "reset": f"{RESET}. Source:  5",
    "reset_failed": f"{PREFIX}GPU reset end with ret = -62",
    "resume_failed": f"amdgpu {GPU}: resume of IP block <gfx_v11_0> failed -110",
    "init_failed": f"{PREFIX}Fatal error during GPU init",
    "ring_test": f"amdgpu {GPU}: [drm:amdgpu_ib_ring_tests [amdgpu]] *ERROR* IB test failed on a",
    "queue_preemption": "amdgpu: Failed to restore process queues",
    "out_of_memory": "Out of memory: Killed process 7 (a) total-vm:1kB, anon-rss:1kB",
    "memory_limit": "Memory cgroup out of memory: Killed process 7 (a) total-vm:1kB",
    "submission_refused": "[drm:cs_ioctl [amdgpu]] *ERROR* Failed to initialize parser -125!",
    "display": f"amdgpu {GPU}: [drm] *ERROR* [CRTC:73:crtc-0] flip_done timed out",
    "other": f"{PREFIX}something that no kernel has said yet",
    "vram_lost": "[drm] VRAM is lost due to GPU reset!",
    "wedged": f"amdgpu {GPU}: [drm] device wedged, needs recovery",
    "page_fault": f"{PREFIX}[mmhub0] no-retry page fault (src_id:0 ring:0 vmid:1 pasid:3)",
    "mes": f"{PREFIX}MES ring buffer is full.",
    "smu": f"{PREFIX}SMU: I'm not done with your previous command: SMN_C2PMSG_66:0x00000006",
    "thermal": f"{PREFIX}ERROR: GPU over temperature range(SW CTF) detected!",
    "coredump": f"{PREFIX}[drm] AMDGPU device coredump file has been created",
    "svm_mapping": "amdgpu: SVM mapping failed, exceeds resident system memory limit",
    "killed_entity": "[drm:drm_sched_entity_push_job [gpu_sched]] *ERROR* "
    "Trying to push to a killed entity",
}
seeded = settings(derandomize=True, database=None, deadline=None)


@pytest.fixture
def file(tmp_path):
    return LogFile(tmp_path)


@pytest.fixture
def log(file):
    with contextlib.closing(KernelLog(file.root)) as log:
        yield log


def kinds(log):
    return [incident.kind for incident in log.read().recent]


@pytest.mark.parametrize("name", CAPTURED)
def test_captured_logs(file, log, name):
    if not CAPTURES.is_dir():
        pytest.skip("the captures of real kernel logs are not beside this checkout")
    for line in (CAPTURES / f"{name}.log").read_text().splitlines():
        if match := re.fullmatch(r"\[ *([\d.]+)\] (.*)", line):
            file.add(float(match[1]), match[2])
        else:
            minutes, seconds, text = re.search(r":(\d\d):(\d\d) HOST kernel: (.*)", line).groups()
            file.add(60 * int(minutes) + int(seconds), text)
        log.read()
    events = log.read()
    assert [(i.kind, i.pci, i.process, i.pid) for i in events.recent] == CAPTURED[name]
    assert events.counts == {(pci, kind): 1 for kind, pci, *_ in CAPTURED[name]}
    with contextlib.closing(KernelLog(file.root)) as replay:
        assert replay.read() == events


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_is_recognised(file, log, kind):
    file.add(100, EXAMPLES[kind])
    assert kinds(log) == [kind]


@pytest.mark.parametrize(
    ("kind", "line"),
    [
        ("mes", "[drm:mes_v11_0_submit.constprop.0 [amdgpu]] *ERROR* MES failed to response msg=3"),
        ("ring_timeout", "[drm:a [amdgpu]] *ERROR* ring gfx timeout, last signaled seq=1, last"),
        ("ring_test", "[drm:a [amdgpu]] *ERROR* amdgpu: ring 2 test failed (scratch(0xC040)=0xCA)"),
        ("ring_test", "[drm:process_one_work] *ERROR* ib ring test failed (-110)."),
        ("resume_failed", "[drm:a [amdgpu]] *ERROR* resume of IP block <psp> failed -62"),
        ("resume_failed", f"amdgpu {GPU}: PM: failed to resume async: error -110"),
        ("resume_failed", f"amdgpu {GPU}: PM: dpm_run_callback(): pci_pm_resume returns -110"),
        ("page_fault", f"amdgpu {GPU}: GPU fault detected: 147 0x0a184801"),
        ("queue_preemption", "qcm fence wait loop timeout expired"),
        ("queue_preemption", "amdgpu: cp queue preemption time out."),
        ("queue_preemption", "amdgpu: Failed to evict queues of pasid 0x8001"),
        ("out_of_memory", "Out of memory: Kill process 7 (a) score 900 or sacrifice child"),
        ("out_of_memory", "[drm:a [amdgpu]] *ERROR* Not enough memory for command submission!"),
        ("display", "[drm:drm_a [drm_kms_helper]] *ERROR* [CRTC:34:crtc-0] flip_done timed out"),
        ("display", f"{PREFIX}[drm] *ERROR* dc_dmub_srv_log: DMCUB error - collecting data"),
        ("queue_preemption", "kfd: unmapping queues failed."),
        ("smu", "amdgpu: [powerplay] Failed to export SMU metrics table!"),
        ("wedged", f"{PREFIX}device lost from bus!"),
    ],
)
def test_other_wordings(file, log, kind, line):
    file.add(100, line)
    assert kinds(log) == [kind]


def test_an_unknown_error_counts_unless_it_is_noise_or_part_of_an_incident(file, log):
    unknown = EXAMPLES["other"]
    file.add(5, unknown)
    file.add(100, unknown, priority=4)
    file.add(200, f"{PREFIX}PSP is resuming...", unknown)
    file.add(300, fault(), unknown)
    assert kinds(log) == ["page_fault"]
    for seconds in range(400, 900, 10):
        file.add(seconds, unknown)
    assert kinds(log) == ["page_fault", "other"]


def test_each_kill_names_its_process_and_takes_in_the_refusals_after_it(file, log):
    for pid, name in ((7, "(sd-pam)"), (8, "llama) server")):
        file.add(100, f"Out of memory: Killed process {pid} ({name}) total-vm:1kB")
    file.add(101, f"amdgpu {GPU}: [drm] *ERROR* Not enough memory for command submission!")
    assert [(i.process, i.pid) for i in log.read().recent] == [
        ("(sd-pam)", 7),
        ("llama) server", 8),
    ]


def test_the_manual_lists_each_kind():
    manual = (Path(__file__).resolve().parents[3] / "docs/reference/events.md").read_text()
    listed = re.findall(r"(?m)^\| `(\w+)` \| (.*) \| (?:(\d+) s)? \|$", manual)
    assert [(name, text, int(gap or 0)) for name, text, gap in listed] == [
        (name, kind.description, kind.gap) for name, kind in incident_kinds.KINDS.items()
    ]


def test_what_is_no_incident(file, log):
    file.add(1, RESET, priority=11)
    file.add(
        100,
        "i915 0000:00:02.0: [drm] device wedged, needs recovery",
        "radeon 0000:01:00.0: GPU reset begin!",
        "[drm:radeon_job [radeon]] *ERROR* ring gfx timeout, signaled seq=1",
        f"usb 1-1: Product: {RESET}",
        f"amdgpu {GPU}: [drm] device wedged, but recovered through reset",
        f"{PREFIX}GPU reset end with ret = 0",
        "amdxdna 0000:c6:00.1: [drm] *ERROR* aie2_get_info: Not supported request parameter 2",
        "[drm:drm_a [drm_kms_helper]] *ERROR* [CRTC:51:pipe A] flip_done timed out",
        "[drm] *ERROR* from a driver that does not give its name",
        "amdgpu: Freeing queue vital buffer 0x7f0000000000, queue evicted",
        f"{PREFIX}SMU is resuming...",
        culprit("GPU reset begin", 5),
    )
    assert log.read().counts == {}


@pytest.mark.parametrize(
    ("lines", "count"),
    [
        ([(5 * n, SMU) for n in range(100)], 1),
        ([(0, SMU), (100, SMU)], 2),
        ([(0, SMU), (1, f"{PREFIX}GPU reset(1) succeeded!"), (2, SMU)], 2),
        ([(0, SMU), (0, SMU.replace("c5", "03"))], 2),
        ([(n, line) for n in range(50) for line in (fault(), culprit("a", 9))], 1),
        ([(n, fault(n % 2)) for n in range(50)], 2),
        ([(0, fault()), (0, culprit("a", 9)), (1, fault()), (1, culprit("a", 12))], 2),
        ([(0, RESET), (1, RESET)], 2),
        ([(0, timeout()), (0.1, timeout("sdma0")), (10, timeout())], 1),
        ([(0, timeout()), (1, timeout(signaled=9))], 2),
        ([(0, timeout()), (1, f"{PREFIX}Ring gfx_0.0.0 reset succeeded"), (2, timeout())], 2),
        ([(0, EXAMPLES["ring_timeout"]), (5, EXAMPLES["ring_timeout"])], 2),
        ([(0, "amdgpu: MES failed to respond to msg=3"), (0, EXAMPLES["mes"])], 1),
        ([(0, f"{PREFIX}ASIC reset failed"), (1, f"{PREFIX}GPU Recovery Failed: -62")], 1),
    ],
)
def test_grouping(file, log, lines, count):
    for seconds, line in lines:
        file.add(seconds, line)
    assert sum(log.read().counts.values()) == count


def test_lines_without_an_address(file, log):
    file.add(1, RESET, EXAMPLES["vram_lost"])
    file.add(2, EXAMPLES["svm_mapping"], device="0000:03:00.0")
    file.add(500, EXAMPLES["killed_entity"])
    assert [incident.pci for incident in log.read().recent] == [GPU, GPU, "0000:03:00.0", ""]


def test_a_culprit_comes_late_and_has_any_name(file, log):
    file.add(1, fault())
    before = log.read()
    file.add(1, culprit('a "\n\udcff\\ é', 7))
    [incident] = log.read().recent
    assert (incident.process, incident.pid) == ('a "\n\\xff\\ é', 7)
    assert before.recent[0].pid == 0


def test_a_file_is_torn_emptied_and_replaced(file, log):
    file.append(record(0, 1, RESET)[:-4])
    assert kinds(log) == []
    file.append(record(0, 1, RESET)[-4:])
    assert kinds(log) == ["reset"]
    assert log.read() is log.read()
    file.path.write_bytes(record(1, 2, SMU) + record(2, 3, fault()))
    assert kinds(log) == ["reset", "smu", "page_fault"]
    (file.root / "new").write_bytes(record(2, 3, fault()) + record(3, 4, RESET))
    (file.root / "new").replace(file.path)
    assert kinds(log) == ["reset", "smu", "page_fault", "reset"]
    file.path.unlink()
    assert log.read() is None
    assert "does not exist" in log.problem
    file.boot("second-boot")
    file.add(1, RESET)
    assert (kinds(log), log.problem) == (["reset"], "")


def test_a_fifo_never_blocks(file, log):
    file.path.unlink()
    os.mkfifo(file.path)
    assert kinds(log) == []
    with file.path.open("wb", buffering=0) as writer:
        assert kinds(log) == []
        writer.write(record(0, 1, RESET))
        assert kinds(log) == ["reset"]


def test_a_device_gives_one_record_a_read_and_reports_overruns(file, log, monkeypatch):
    file.path.unlink()
    file.path.symlink_to("/dev/zero")
    assert kinds(log) == []
    answers = [b"\n", record(0, 1, RESET), errno.EPIPE, record(90, 2, RESET), errno.EAGAIN]

    def read(*_):
        if isinstance(answer := answers.pop(0), int):
            raise OSError(answer, "")
        return answer

    with monkeypatch.context() as patch:
        patch.setattr(os, "read", read)
        assert kinds(log) == ["reset", "reset"]


def test_a_masked_or_forbidden_log_is_not_a_quiet_one(file, log, monkeypatch):
    file.path.unlink()
    file.path.symlink_to("/dev/null")
    assert log.read() is None
    assert "some other device" in log.problem

    def refuse(*_):
        raise OSError(errno.EPERM, "")

    with monkeypatch.context() as patch:
        patch.setattr(os, "open", refuse)
        assert log.read() is None
    assert "CAP_SYSLOG" in log.problem


def test_a_long_log_read_by_several_threads(file, log):
    line = EXAMPLES["vram_lost"]
    file.append(b"".join(record(n, 100 * n, line, device=GPU) for n in range(5000)))
    with ThreadPoolExecutor(4) as threads:
        for events in threads.map(lambda _: log.read(), range(8)):
            assert events.counts == {(GPU, "vram_lost"): 5000}
            assert len(events.recent) == incidents.MAX_RECENT
            assert events.recent[-1].sequence == 4999


def test_an_archive_has_only_the_drivers_records(file):
    file.add(1, "usb 1-1: SerialNumber: 1234")
    file.add(2, RESET, device=GPU)
    file.add(3, RESET, priority=14)
    assert gpu_records(file.root) == record(1, 2, RESET, device=GPU)
    assert gpu_records(file.root / "nowhere") == b""


PIECES = [b"3,1,5,-;", b"\n", b" ", b"\\x", b"9" * 5000, f" DEVICE=+pci:{GPU}\n".encode()]
PIECES += [line.encode() for line in (*EXAMPLES.values(), culprit("a", 1), PREFIX)]


@seeded
@given(st.lists(st.sampled_from(PIECES) | st.binary(), max_size=60), st.booleans())
def test_no_bytes_raise_or_pile_up(chunks, more):
    grouper, rest = incidents.Grouper(), b""
    for chunk in chunks:
        whole, rest = kmsg.split(rest + chunk, more=more)
        assert len(rest) <= kmsg.MAX_RECORD
        for each in kmsg.parse(whole):
            grouper.add(each)
    assert grouper.counts.total() == len(grouper.recent)


LINES = [*EXAMPLES.values(), fault(), timeout(), culprit("a", 1), culprit("b", 5)]


@seeded
@given(st.lists(st.tuples(st.integers(0, 40), st.sampled_from(LINES))), st.integers(1, 300))
def test_how_the_bytes_are_divided_changes_nothing(lines, size):
    data = b"".join(record(n, *line, device=GPU) for n, line in enumerate(lines))
    found, rest = [], b""
    for start in range(0, len(data), size):
        whole, rest = kmsg.split(rest + data[start : start + size], more=True)
        found += kmsg.parse(whole)
    found += kmsg.parse(rest)
    assert [(r.seconds, r.text, r.pci) for r in found] == [(*line, GPU) for line in lines]
    grouper = incidents.Grouper()
    for each in found:
        grouper.add(each)
    assert len({incident.sequence for incident in grouper.recent.values()}) == len(grouper.recent)
