"""What `health`, `doctor` and `status` make of kernel logs such as owners have reported."""

import asyncio

import pytest

from apufleet.verdicts import verdict_name
from apufleet_agent.health import assessment, faults, status_screen
from apufleet_agent.health.gathering import gather
from apufleet_agent.jobs.diagnosis import diagnose
from apufleet_agent.reports import harm
from apufleet_agent.simulation import SimulatedHost
from apufleet_agent.telemetry.kernel_log import KernelLog
from apufleet_agent.telemetry.sampler import Sampler

MES = "MES failed to respond to msg=MISC (WAIT_REG_MEM)"
PREEMPTION = (
    "Queue preemption time out",
    "Failed to evict process queues",
    "Failed to quiesce KFD",
)
RESUME = ("ring mes_kiq_3.1.0 test failed (-110)", "resume of IP block <gfx_v11_0> failed -110")
HANG = ("ring gfx_0.0.0 timeout, signaled seq=1", " Process llama-server pid 12 thread a pid 12")
RING_RESET = "Starting gfx_0.0.0 ring reset"
NO_START = "Fatal error during GPU init"
STARTED = "[drm] Initialized amdgpu 3.64.0 for 0000:{}:00.0 on minor 1"
RECOVERY = ("GPU reset begin!", "GPU reset(1) succeeded!")
# By name: what is logged at each of some seconds, and `health`'s state ten minutes later.
LOGS = {
    "failed resume": ({0: RESUME}, "CRITICAL"),
    "failed resume, then a reset": ({0: RESUME, 9: RECOVERY}, "UNKNOWN"),
    "dead ring": ({0: ["IB test failed on gfx_0.0.0 (-110)"]}, "CRITICAL"),
    "dead video ring": ({0: ["IB test failed on vcn_0", "ib ring test failed"]}, "WARNING"),
    "one MES timeout": ({0: [MES, "failed to reg_write_reg_wait"]}, "WARNING"),
    "MES timeouts far apart": ({0: [MES], 1020: [MES], 2040: [MES]}, "WARNING"),
    "MES storm": ({seconds: [MES] for seconds in (0, 2.7, 5.4)}, "CRITICAL"),
    "MES storm, then one": ({seconds: [MES] for seconds in (0, 3, 6, 999)}, "CRITICAL"),
    "MES unrecoverable": ({0: [MES, "MES might be in unrecoverable state"]}, "CRITICAL"),
    "one preemption": ({0: PREEMPTION}, "WARNING"),
    "preemptions": (dict.fromkeys((0, 4, 8), PREEMPTION), "CRITICAL"),
    "fast storm": ({tenths / 10: [MES] for tenths in range(60)}, "CRITICAL"),
    "slow storm": ({minutes * 65: [MES] for minutes in range(5)}, "CRITICAL"),
    "soft recovery": ({0: ["ring gfx_0.0.0 timeout, but soft recovered"]}, "UNKNOWN"),
    "silent ring reset": ({0: [*HANG, RING_RESET]}, "WARNING"),
    "failed ring reset": ({0: [*HANG, RING_RESET], 2: ["Ring gfx_0.0.0 reset failed"]}, "CRITICAL"),
    "two dead rings": ({0: ["IB test failed on vcn_0", "IB test failed on gfx_0"]}, "CRITICAL"),
    "lost from PCI": ({0: ["not ready 65535ms after resume; giving up"]}, "CRITICAL"),
    "unplugged": ({0: ["device lost from bus!", "finishing device."]}, "UNKNOWN"),
    "failed start": ({0: [NO_START, "finishing device."]}, "CRITICAL"),
    "failed start, then one": ({0: [NO_START], 9: [STARTED.format("c5")]}, "UNKNOWN"),
    "failed start beside a GPU": ({0: [STARTED.format("03"), NO_START]}, "UNKNOWN"),
    "endless reset": ({0: ["GPU reset begin!"], 2: [MES]}, "CRITICAL"),
    "display hang": (
        {n: ["[drm] *ERROR* flip_done timed out"] for n in range(0, 99, 9)},
        "UNKNOWN",
    ),
    "no memory": ({0: ["Not enough memory for command submission!"]}, "UNKNOWN"),
    "recovered hang": ({0: [*HANG, "Ring gfx_0.0.0 reset succeeded"], 84: ["odd"]}, "UNKNOWN"),
}


def build(root, lines):
    host = SimulatedHost(root)
    for seconds, said in lines.items():
        host.log(1000 + seconds, *said)
    host.write("proc/uptime", f"{1600 + max(lines)} 1")
    return Sampler(root), gather(root / "state", root)


def doctor(sampler, evidence):
    found = asyncio.run(diagnose(sampler, [], 60, evidence)).host.findings
    return {each.id: verdict_name(each.severity) for each in found}


def status(sampler, evidence):
    before = sampler.sample()
    return status_screen.rows(before, sampler.sample(), {}, evidence, "idle")


@pytest.mark.parametrize("name", LOGS)
def test_all_three_agree_on_what_is_critical(tmp_path, name):
    lines, state = LOGS[name]
    sampler, evidence = build(tmp_path, lines)
    # With no fault, the host is only untested.
    assert assessment.assess(evidence, (), None).state.name == state
    found = doctor(sampler, evidence)
    assert (found.get("gpu-fault") == "fail") == (state == "CRITICAL")
    assert state == "CRITICAL" or found == {"gpu-incidents": "warn"}
    assert ("has not recovered" in status(sampler, evidence)[0][1]) == (state == "CRITICAL")


def test_status_names_an_incidents_process_age_and_outcome(tmp_path):
    texts = [text for _, text in status(*build(tmp_path, LOGS["recovered hang"][0]))]
    assert "ring timeout in llama-server (pid 12) 11m 24s ago, and the GPU recovered" in texts


def test_the_process_is_named_however_much_follows_its_hang(tmp_path):
    lines = {0: HANG, 2: ["Ring gfx_0.0.0 reset failed", RECOVERY[0]], 4: [MES, RECOVERY[1]]}
    assert any("llama-server" in text for _, text in status(*build(tmp_path, lines)))


def test_an_unknown_error_is_no_problem_and_an_unreadable_log_is_not_examined(tmp_path):
    sampler, evidence = build(tmp_path, {0: ["odd"]})
    assert doctor(sampler, evidence) == {}
    (tmp_path / "dev/kmsg").unlink()
    diagnosis = asyncio.run(diagnose(Sampler(tmp_path), [], 60, gather(tmp_path, tmp_path)))
    assert any(each.startswith("gpu-fault, gpu-incidents") for each in diagnosis.host.not_examined)


def test_a_timeout_harms_a_job_and_stays_a_fault_only_once_it_goes_on(tmp_path):
    host, log = SimulatedHost(tmp_path), KernelLog(tmp_path)
    before, known, harmed = log.read(), faults.Faults(), []
    for seconds in (100, 103, 106):
        host.log(seconds, MES)
        known = faults.after_log(known, log.read())
        lasting = faults.is_lasting(known.unrecovered[0], 1000)
        harmed.append((bool(harm.logged(before, log.read())), lasting))
    assert harmed == [(False, False), (False, False), (True, True)]
