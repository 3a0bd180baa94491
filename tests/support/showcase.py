"""A made-up fleet with some weeks of history, for the tests of the fleet page and its picture."""

import random
from datetime import UTC, datetime, timedelta

from apufleet.v1.host_pb2 import Gpu
from apufleet_agent.config.installation import BARE
from apufleet_collector.db import urls
from apufleet_collector.db.database import opened
from apufleet_collector.dispatch import offers
from tests.support import made_up_results
from tests.support.scripted_agent import case, hello, schedule, timing
from tests.support.stores import Store

# What a host can put into any text that it sends.
MARKUP = "<script>document.title='run'</script><img src=x onerror=alert(1)>\"'&amp;\u202e"
HOSTS = [f"halo-{number:02}" for number in range(1, 9)]
UPGRADED, BROKEN, OFFLINE = HOSTS[:3], HOSTS[4], HOSTS[7]
OLD = {"kernel": "6.18.9", "rocm": "7.1.1", "torch": "2.10.0", "board": "AXB35"}
NEW = OLD | {"rocm": "7.2.0"}
_SPEEDS = {
    "matmul/bf16/4096": (36e12, "FLOP/s"),
    "matmul/fp32/4096": (3.1e12, "FLOP/s"),
    "bandwidth/read/512MiB": (212e9, "B/s"),
    "attention-speed/flash/forward/bf16/4096": (19e12, "FLOP/s"),
    "train/cnn/group/bf16/1024": (21e3, "samples/s"),
}
_SENSORS = {
    "samples": 300,
    "temperature_celsius": {"minimum": 44, "mean": 71, "maximum": 83},
    "socket_power_watts": {"minimum": 12, "mean": 96, "maximum": 119},
    "clock_hertz": {"minimum": 6e8, "mean": 2.7e9, "maximum": 2.9e9},
    "throttling": [{"reason": "spl", "ratio": 0.2}],
}


def introduction(name, stack, text):
    labels = {"rack": "a" if name < HOSTS[4] else "b"}
    labels |= {"note": text.removesuffix("\u202e")} if text else {}
    said = hello(name, labels=labels, runtime="rocm", stack=stack, catalogue=BARE.catalogue())
    said.host.runtimes[0].device, said.host.agent_version = "gpu", "0.1.0"
    said.host.gpus.append(Gpu(pci="0000:c5:00.0", gfx_target="gfx1151", name="Strix Halo"))
    return said


def build(path, *, days=12, text=""):
    """Write a SQLite database. `text` goes wherever a host can put some."""
    draw = random.Random(1)
    with opened(urls.sqlite(path)) as database:
        store, host_epochs = Store(database), {}
        store.now = datetime.now(UTC) - timedelta(days=days, hours=1)
        for day in range(-days, 0):
            stacks = {name: _stack(name, day, text) for name in HOSTS}
            for name in HOSTS:
                if day == -days or stacks[name] != _stack(name, day - 1, text):
                    said = introduction(name, stacks[name], text)
                    host_epochs[name] = store.write(offers.connect, said, "192.0.2.1").host_epoch
                    store.see(host_epochs[name])
            if day == -days:
                checks = ["correctness", "memory", "benchmark"]
                # Half a day off, so that it does not fire while someone looks.
                cron = f"0 {(store.now.hour + 12) % 24} * * *"
                store.apply(schedule(cron=cron, spec={"checks": checks}))
            store.live(86400, *host_epochs.values())
            for name, host_epoch in host_epochs.items():
                cases = [*_checks(name, day, text), *_timings(stacks[name], draw)]
                for each in cases:
                    each.device = "gpu:0"
                store.run(host_epoch, *cases, stack=stacks[name], telemetry=_SENSORS)


def connect(script, collector, text=""):
    for name in HOSTS:
        if name != OFFLINE:
            agent = script.stream(collector)
            agent.send(hello=introduction(name, _stack(name, -1, text), text))
            agent.expect("welcome")
            state, reason = {
                HOSTS[1]: ("BUSY", f"llama-server is using the GPU{text}"),
                HOSTS[5]: ("RESIDENT", "llama-server holds 61 GiB"),
            }.get(name, ("IDLE", ""))
            agent.status(False, "made up", state=f"HOST_STATE_{state}", state_reason=reason)


def _stack(name, day, text):
    return NEW | {"rocm": NEW["rocm"] + text} if name in UPGRADED and day >= -4 else OLD


def _timings(stack, draw):
    for name, (usual, unit) in _SPEEDS.items():
        slowed = 0.69 if stack != OLD and "/bf16/" in name and "attention" not in name else 1
        made = timing(name, usual * slowed * draw.gauss(1, 0.006))
        made.measurements[0].unit = unit
        yield made


def _checks(name, day, text):
    yield from map(case, ("probe/kernel", "transfer/copy/1MiB", "memory/churn"))
    if name == BROKEN and day >= -1:
        yield made_up_results.wrong(
            "numerics/matmul/tall/fp16", **({"stderr": text} if text else {})
        )
    else:
        yield case("numerics/matmul/tall/fp16")
    if text:
        yield case(f"probe/{text}", "warn", message=text, details={text: f"{text}\n{text}"})
    for feature in ("causal", "bool-mask", "head-72") if day == -1 else ("causal",):
        for backend in ("flash", "efficient", "math"):
            for dtype in made_up_results.DTYPES:
                cell = f"attention/{backend}/{feature}/{dtype}"
                declined = backend == "flash" and dtype == "fp32"
                yield (
                    case(cell, "skip", message="flash needs fp16 or bf16")
                    if declined
                    else case(cell)
                )
