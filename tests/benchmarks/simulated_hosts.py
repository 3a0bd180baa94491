"""What a Strix Halo host would say of itself and of its benchmarks. The figures are made up."""

import random

from apufleet import __version__
from apufleet.v1.agent_pb2 import AttemptReport, Hello
from apufleet.v1.event_pb2 import EventKind
from apufleet.v1.host_pb2 import Host
from apufleet.v1.result_pb2 import CaseResult
from apufleet_agent.config import catalogue
from apufleet_agent.runtimes.fingerprints import fingerprint
from apufleet_agent.telemetry.kernel_log import KINDS
from apufleet_collector.web.metric_families import DEFAULT_HEADLINES

MEASUREMENTS = 50
_CATALOGUE = catalogue.describe()
_CATALOGUE.event_kinds.extend(EventKind(name=name, summary=text) for name, text in KINDS.items())
_FIRMWARE = "asd imu me mec mes mes_kiq pfp rlc sdma smc ta_dtm ta_hdcp vcn vpe"
_STACK = {
    "bios": "3.04",
    "board.vendor": "Example",
    "power_profile": "performance",
    "gfx_target": "gfx1151",
    "vbios": "113-STRXLGEN-001",
    "performance_level": "auto",
    "compute_units": "40",
    "memory.clock": "1000",
    "memory.vram": str(512 << 20),
    "memory.gtt": str(120 << 30),
    "param.amdgpu.cwsr_enable": "1",
    "param.amdgpu.noretry": "-1",
    "param.amdgpu.ppfeaturemask": "0xfff7bfff",
    "param.ttm.pages_limit": "31457280",
    "python": "3.12.9",
    "torch": "2.12.0+rocm7.2",
    "torch.commit": "5" * 40,
    "hip": "7.2.0",
    "aotriton": "0.11.1",
    **{f"firmware.{name}": f"0x{index:08x}" for index, name in enumerate(_FIRMWARE.split())},
}
# Four boards and five kernels.
_STACKS = [
    fingerprint({**_STACK, "board": f"board-{index % 4}", "kernel": f"6.18.{index % 5}"})
    for index in range(20)
]
_TELEMETRY = {
    "samples": 6,
    "temperature_celsius": {"minimum": 61.5, "mean": 70.2, "maximum": 74.0},
    "socket_power_watts": {"minimum": 96.0, "mean": 114.3, "maximum": 120.0},
    "clock_hertz": {"minimum": 2.6e9, "mean": 2.8e9, "maximum": 2.9e9},
    "busy_ratio": {"minimum": 0.9, "mean": 0.98, "maximum": 1.0},
    "gtt_bytes": {"minimum": 1e9, "mean": 1.2e9, "maximum": 1.3e9},
    "cpu_busy_ratio": {"minimum": 0.03, "mean": 0.04, "maximum": 0.06},
    "throttling": [{"reason": "fppt", "ratio": 0.1}],
}
_FURTHER = (
    {
        "name": "best_time",
        "value": 4e-3,
        "unit": "s",
        "samples": [4e-3 + n / 1e5 for n in range(10)],
    },
    {"name": "median_time", "value": 4.1e-3, "unit": "s", "better": "BETTER_LOWER"},
    {"name": "first_time", "value": 0.31, "unit": "s"},
    {"name": "peak_memory", "value": 1.1e8, "unit": "B"},
    {"name": "pool_share", "value": 8.2e-4, "unit": "1"},
    {"name": "peak_share", "value": 0.58, "unit": "1"},
)


def name_of(number):
    return f"halo-{number:04}"


def hello(number):
    runtime = {"name": "rocm", "kind": "RUNTIME_KIND_INTERPRETER", "device": "gpu"}
    host = Host(
        name=name_of(number),
        labels={"rack": f"r{number // 40}", "site": "lab"},
        agent_version=__version__,
        gpus=[{"pci": "0000:c5:00.0", "gfx_target": "gfx1151", "name": "Radeon 8060S"}],
        runtimes=[{**runtime, "source": "/opt/rocm/bin/python", "fingerprint": _stack(number)}],
        metrics_address="127.0.0.1:21151",
    )
    return Hello(host=host, agent_id=f"{number:032x}", catalogue=_CATALOGUE)


class Timings:
    """Reports of 50 measurements, shared out among so many timed cases."""

    def __init__(self, cases):
        in_torch = (each for each in DEFAULT_HEADLINES if not each.startswith("llm"))
        names = [pattern.replace("*", "1GiB") for pattern in in_torch][:cases]
        names += [f"matmul/fp16/{64 * size}" for size in range(1, cases - len(names) + 1)]
        self._random = random.Random(cases)
        self._template = AttemptReport(
            attempt={
                "outcome": "ATTEMPT_OUTCOME_COMPLETED",
                "seconds": 95.5,
                "environments": [{"variables": {"HSA_ENABLE_SDMA": "0"}}],
                "host_state": "HOST_STATE_IDLE",
                "telemetry": _TELEMETRY,
            },
            cases=[
                _case(name, len(range(index, MEASUREMENTS, cases)))
                for index, name in enumerate(names)
            ],
        )

    def report(self, number, key, *, slow=False):
        """With 0.5 % of noise. A slow host has lost a fifth, in one case or a few."""
        report = AttemptReport(key=key)
        report.MergeFrom(self._template)
        report.attempt.fingerprint.CopyFrom(_stack(number))
        for index, case in enumerate(report.cases):
            loss = 0.8 if slow and index % 8 == number // 10 % 8 else 1
            case.measurements[0].value *= loss * self._random.gauss(1, 0.005)
        return report


def _stack(number):
    return _STACKS[number % len(_STACKS)]


def _case(name, measurements):
    main = {"name": "throughput", "value": 3.4e13, "unit": "FLOP/s", "better": "BETTER_HIGHER"}
    return CaseResult(
        check=name.partition("/")[0],
        id=name,
        device="gpu:0",
        verdict="VERDICT_PASS",
        seconds=1.7,
        measurements=[main, *_FURTHER][:measurements],
        conditions="CONDITIONS_CLEAN",
        definition="v1 steps=10 warmup=3",
        telemetry=_TELEMETRY,
    )
