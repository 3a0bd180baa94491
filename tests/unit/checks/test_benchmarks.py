"""Each benchmark gives consistent figures on honest torch, and none on a planted fault."""

import dataclasses
import math
import subprocess
import sys
import types

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from apufleet.errors import InvalidInput
from apufleet_checks import devices, timing
from apufleet_checks.allocations import peak_bytes
from apufleet_checks.benchmarks import figures, peaks, train
from apufleet_checks.benchmarks.models import PolicyValue, Transformer
from apufleet_checks.cases import Failure, Skip, Trial, Untestable
from apufleet_checks.hazards import hazard_of
from tests.support.faults import Kernel, damage
from tests.support.placement import META, fake_mode
from tests.support.programs import ROOT
from tests.support.trials import CPU, Damage, cases_of, measured, plan_for, run_case

SMALL = {
    "steps": "2",
    "warmup": "0",
    "sizes": "48",
    "layouts": "nn,nt,tn,tt,decode",
    "lengths": "150",
    "heads": "2",
    "head_size": "16",
    "dtypes": "fp32,fp16,bf16",
    "channels": "8",
    "blocks": "1",
    "batches": "1,6,37,66",
    "width": "16",
    "layers": "1",
    "context": "8",
    "sequences": "4",
}
FLASH = "_scaled_dot_product_flash_attention_for_cpu"
HALO = {"gfx_target": "gfx1151", "compute_units": 40, "max_clock_hertz": 2.9e9}
HALO |= {"memory_clock_hertz": 1e9, "memory_bus_bits": 256}


@pytest.fixture(autouse=True)
def single_calls(monkeypatch):
    monkeypatch.setattr(timing, "_SAMPLE_SECONDS", 1e-9)
    monkeypatch.setattr(timing, "_GPU_SECONDS", 1e-9)


def run(case_id, params=None, device=CPU, **options):
    check = case_id.partition("/")[0]
    plan = plan_for(check, SMALL | (params or {}), **options)
    # Below what a job may ask for.
    plan = dataclasses.replace(plan, params={**plan.params, "buffer": 64 << 10})
    trial = Trial(dataclasses.replace(plan, on_gpu=device != CPU), case_id, device, lambda: None)
    devices.seed_all(trial.seed, CPU)
    cases_of(check, plan)[case_id].run(trial)
    return trial


COPIES = [
    f"bandwidth/{way}/{kind}/64KiB"
    for way in ("to-device", "to-host")
    for kind in ("pageable", "pinned", "mapped")
]
WORK = {
    **{f"matmul/bf16/{layout}/48": 2 * 48**3 for layout in ("nt", "tn", "tt")},
    "matmul/fp16/decode/48": 2 * 48 * 8 * 48,
    **dict.fromkeys(["bandwidth/read/64KiB", "bandwidth/write/64KiB", *COPIES], 1 << 16),
    "bandwidth/copy/64KiB": 2 << 16,
    **{
        f"attention-speed/{backend}/{way}/{dtype}/150": products * 2 * 150**2 * 16
        for backend in ("flash", "math")
        for way, products in (("forward", 2), ("backward", 4))
        for dtype in devices.DTYPES
    },
    **{f"train/cnn/{n}/{d}/6": 6 for n in ("group", "batch", "none") for d in ("fp32", "bf16")},
    **{f"train/cnn/batch/fp32/{batch}": batch for batch in (1, 37, 66)},
    **{f"train/transformer/{dtype}/4x8": 32 for dtype in ("fp32", "bf16")},
}


@pytest.mark.parametrize("case", WORK)
def test_figures_are_consistent(case):
    trial = run(case, host={"pool_bytes": 1 << 30, "chips": {"0000:c5:00.0": HALO}})
    found = measured(trial)
    assert (trial.measurements[0]["name"], trial.measurements[0]["better"]) == (
        "throughput",
        "BETTER_HIGHER",
    )
    assert found["throughput"] == pytest.approx(WORK[case] / found["best_time"])
    assert found["pool_share"] == found["peak_memory"] / (1 << 30) > 0
    assert "peak_share" not in found
    threads = torch.get_num_threads()
    assert trial.definition.endswith(f"steps=2 warmup=0 threads={threads} heap=kept")
    assert trial.timed[1] - trial.timed[0] >= 2 * found["best_time"]


def nothing(op):
    """Does its work the first time only."""
    calls = []

    def instead(real, *args, **kwargs):
        calls.append(None)
        return real(*args, **kwargs) if len(calls) == 1 else args[0]

    return Kernel(op, instead)


def lose(*where):
    return lambda output: output[where].zero_()


def half_the_batch(real, gradient, *args):
    kept = gradient.clone()
    kept[len(kept) // 2 :] = 0
    return real(gradient, *args)[0], *real(kept, *args)[1:]


def without_strides(real, a, b, out):
    return real(*(each if each.is_contiguous() else each.T for each in (a, b)), out=out)


def tile(op, result, rows):
    return lambda: damage(op, lose(0, 1, rows), result=result)


FAULTS = [
    *(
        (f"matmul/bf16/{layout}/48", lambda: Kernel("mm", without_strides), "wrong product")
        for layout in ("nt", "tn", "tt")
    ),
    ("matmul/fp16/decode/48", lambda: damage("mm", lose(0, slice(300, 316))), "wrong product"),
    (
        "bandwidth/read/64KiB",
        lambda: Kernel("sum", lambda real, x, *a, **k: real(x[: len(x) - bool(k)], *a, **k)),
        "the sum",
    ),
    ("bandwidth/write/64KiB", lambda: nothing("fill_"), "after a fill"),
    *(
        (
            case,
            lambda: damage("copy_", lose(-1), lambda to, *_: to.dtype == torch.int64),
            "bytes differ",
        )
        for case in COPIES
    ),
    ("bandwidth/copy/64KiB", lambda: nothing("copy_"), "bytes differ"),
    ("bandwidth/launch/queued", lambda: nothing("add_"), "which reads 1"),
    ("attention-speed/flash/forward/bf16/150", tile(FLASH, 0, slice(32, 64)), "wrong output"),
    (
        "attention-speed/flash/forward/fp16/150",
        lambda: Kernel(FLASH, lambda real, q, k, v, *_, **__: real(q, k, v)),
        "wrong output",
    ),
    *(
        (
            "attention-speed/flash/backward/bf16/150",
            tile(f"{FLASH}_backward", at, slice(32, 64)),
            f"gradient of {name}",
        )
        for at, name in enumerate("qkv")
    ),
    ("train/cnn/group/fp32/66", lambda: damage("convolution", lose(-1)), "wrong output"),
    (
        "train/cnn/none/bf16/66",
        lambda: Kernel("convolution_backward", half_the_batch),
        "gradient of",
    ),
    (
        "train/cnn/batch/fp32/6",
        lambda: damage("convolution", lambda out: out.fill_(torch.nan)),
        "NaN",
    ),
    (
        "train/cnn/group/fp32/6",
        lambda: Kernel("addcdiv_", lambda real, weight, *_, **__: weight),
        "the timed steps left",
    ),
    (
        "train/cnn/group/fp32/6",
        lambda: Kernel("addcdiv_", lambda real, *args, value: real(*args, value=1.1 * value)),
        "AdamW update",
    ),
    (
        "train/transformer/bf16/4x8",
        lambda: damage("native_layer_norm_backward", lose(slice(8)), result=1),
        "gradient of",
    ),
]


@pytest.mark.parametrize(("case", "fault", "complaint"), FAULTS)
def test_a_planted_fault_fails(case, fault, complaint):
    with fault(), pytest.raises(Failure, match=complaint):
        run(case)


def test_a_gradient_that_a_bf16_running_sum_could_explain_warns(monkeypatch):
    monkeypatch.setattr(train, "_tolerance", lambda *_: 0.03)
    case = "train/cnn/none/bf16/66"
    assert not run(case).warnings
    with damage("convolution_backward", lambda gradient: gradient.mul_(0.91), result=1):
        assert "summed over the batch in bf16" in run(case).warnings[0]


def test_a_launch_is_a_latency():
    first = run("bandwidth/launch/awaited").measurements[0]
    assert (first["name"], first["unit"], first["better"]) == ("latency", "s", "BETTER_LOWER")


@pytest.mark.parametrize(
    ("case", "params", "reason"),
    [
        ("matmul/fp32/65536", {"sizes": "65536"}, "budget"),
        ("attention-speed/math/forward/fp32/65536", {"lengths": "65536"}, "budget"),
        ("train/cnn/group/fp32/1000000", {"batches": "1000000"}, "budget"),
        ("attention-speed/efficient/forward/fp32/150", {"backends": "efficient"}, "declines"),
        ("matmul/fp32/hipblaslt/48", {"libraries": "hipblaslt"}, "ROCm build"),
        ("train/cnn/group/fp16/6", {}, "not in fp16"),
    ],
)
def test_what_cannot_run_is_a_row_with_its_reason(case, params, reason):
    with pytest.raises(Skip, match=reason):
        run(case, params, host_budget=1 << 30)


def test_a_buffer_that_the_cache_would_flatter_is_refused():
    with pytest.raises(InvalidInput, match="out of range"):
        plan_for("bandwidth", {"buffer": "255MiB"})


def test_a_definition_holds_what_sways_the_figure_and_not_what_selects():
    def definition(**params):
        return run("train/cnn/none/fp32/6", params).definition

    assert definition() == definition(batches="6", width="32") != definition(channels="16")


@pytest.mark.parametrize("model", [PolicyValue(16, 2, "none"), Transformer(64, 2, 8)])
def test_a_model_costs_what_it_says(model):
    network = model.build()
    with FlopCounterMode(display=False) as counter:
        network(model.examples(1, torch.Generator())[0])
    assert model.operations == pytest.approx(counter.get_total_flops(), rel=0.01)
    assert model.weights == pytest.approx(sum(p.numel() for p in network.parameters()), rel=0.01)


def test_peak_memory_counts_what_is_alive_at_once():
    held = torch.ones(1000)
    assert peak_bytes(CPU, lambda: held[:].neg().neg().neg().neg()) == 3 * 4000


@pytest.mark.parametrize("model", [PolicyValue(8, 1, "batch"), Transformer(16, 1, 8)])
def test_a_training_step_leaves_nothing_on_the_cpu(model):
    batch = model.examples(2, torch.Generator())
    training = train.Training(model, model.build(), batch, META, torch.float32)
    # A plain meta tensor refuses a CPU operand too, and unlike a fake one can be a parameter.
    training.step()
    assert {each.device for each in training.results} == {META.place}


class Fetched(Exception):
    pass


class Unreadable(devices.Device):
    def fetch(self, tensor):
        assert tensor.device == self.place
        raise Fetched


@pytest.mark.parametrize(
    "case",
    [
        *("matmul/fp32/tn/48", "matmul/bf16/decode/48", "bandwidth/launch/queued"),
        *("bandwidth/read/64KiB", "bandwidth/copy/64KiB", "bandwidth/to-device/pinned/64KiB"),
        *(f"attention-speed/math/{way}/fp32/150" for way in ("forward", "backward")),
    ],
)
def test_timed_work_is_on_the_device(case, monkeypatch):
    monkeypatch.setattr(timing, "peak_bytes", lambda *_: 0)
    with fake_mode(), pytest.raises(Fetched):
        run(case, device=Unreadable(META.name, META.place))


@pytest.fixture
def gpu(monkeypatch):
    """What torch would say of a Strix Halo."""
    ids = {"pci_domain_id": 0, "pci_bus_id": 0xC5, "pci_device_id": 0}
    properties = types.SimpleNamespace(gcnArchName="gfx1151", **ids)
    monkeypatch.setattr(torch.version, "hip", "7.2")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (1, 1))
    return devices.Device("gpu:0", torch.device("cuda", 0))


def trial_on(gpu, chips):
    return Trial(plan_for("matmul", device="gpu", host={"chips": chips}), "x", gpu, lambda: None)


def test_peaks_come_from_this_very_chip(gpu):
    smaller = HALO | {"compute_units": 32, "memory_clock_hertz": 937e6}
    trial = trial_on(gpu, {"0000:03:00.0": smaller, "0000:c5:00.0": HALO})
    assert peaks.arithmetic(trial, torch.bfloat16) == pytest.approx(59.4e12, rel=1e-3)
    assert peaks.arithmetic(trial, torch.float32) == pytest.approx(29.7e12, rel=1e-3)
    assert peaks.memory(trial) == 256e9
    trial = trial_on(gpu, {"0000:c5:00.0": smaller})
    assert peaks.arithmetic(trial, torch.float16) == pytest.approx(47.5e12, rel=1e-3)
    assert peaks.memory(trial) == pytest.approx(240e9, rel=1e-3)


@pytest.mark.parametrize("chip", [HALO | {"gfx_target": "gfx1201"}, {"gfx_target": "gfx1151"}])
def test_an_unknown_chip_has_no_peak(gpu, chip):
    trial = trial_on(gpu, {"0000:c5:00.0": chip})
    assert peaks.arithmetic(trial, torch.float16) is peaks.memory(trial) is None


def test_a_figure_above_the_peak_is_an_error_and_no_timing(gpu):
    taken = timing.Timing(1, [0.5, 1], (0, 2), 0)
    figures.throughput(trial := trial_on(gpu, {}), taken, 10, "B/s", 80, "v1")
    assert (measured(trial)["peak_share"], trial.definition) == (0.25, "v1 steps=10 warmup=3")
    with pytest.raises(Untestable, match="above this chip's theoretical peak"):
        figures.throughput(trial := trial_on(gpu, {}), taken, 10, "B/s", 19, "v1")
    assert not trial.measurements
    assert not trial.definition


def test_rocm_runs_each_layout_under_each_library_by_default(gpu):
    names = set(cases_of("matmul", plan_for("matmul", device="gpu")))
    assert {"matmul/fp32/8192", "matmul/bf16/decode/4096", "matmul/fp16/rocblas/4096"} < names
    assert {f"matmul/fp16/{name}/nt/4096" for name in devices.BLAS_LIBRARIES} < names


@pytest.mark.parametrize("supported", [True, False])
def test_a_library_is_read_back_and_then_restored(gpu, monkeypatch, supported):
    state = ["cublas"]

    def prefer(name=None):
        state[0] = name.split(".")[-1].lower() if name and supported else state[0]
        return f"_BlasBackend.{state[0].capitalize()}"

    monkeypatch.setattr(torch.backends.cuda, "preferred_blas_library", prefer)
    if supported:
        with devices.blas_library(gpu, "hipblaslt") as in_use:
            assert (in_use, state) == ("hipblaslt", ["cublaslt"])
    else:
        with pytest.raises(Skip, match="would use rocblas"), devices.blas_library(gpu, "hipblaslt"):
            pass
    assert state == ["cublas"]


@pytest.mark.parametrize("seconds", [5e-6, 3e-3, 0.2, 4])
def test_gpu_samples_last_a_second_and_fit_the_timeout(monkeypatch, seconds):
    now = [0.0]

    def spend(amount):
        now[0] += amount

    class Queued(devices.Device):
        def synchronize(self):
            spend(3e-5)

    monkeypatch.undo()
    clock = types.SimpleNamespace(monotonic=lambda: now[0], perf_counter=lambda: now[0])
    monkeypatch.setattr(timing, "time", clock)
    plan = plan_for("matmul", device="gpu", time_limit=600, selected=["case"] * 20)
    trial = Trial(plan, "x", Queued(META.name, META.place), lambda: None)
    taken = timing.time_calls(trial, lambda: spend(seconds))
    assert math.isclose(taken.best, seconds, rel_tol=1e-3)
    assert taken.bounds[1] - taken.bounds[0] >= 1
    assert now[0] < 600 / 20
    assert (len(taken.samples), trial.message[:7]) == ((2, "2 of 10") if seconds > 1 else (10, ""))


# Left to itself, glibc returns these blocks to the kernel after each call.
FAULTING = """
import resource
from apufleet_checks import cases, timing
from tests.support.trials import CPU, plan_for
faults = []
def work():
    faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt)
    return len([b"x" * (16 << 20) for _ in range(6)])
timing.time_calls(cases.Trial(plan_for("matmul"), "x", CPU, lambda: None), work)
print(faults[-2] - faults[-3])
"""


def test_a_timed_call_on_the_cpu_does_not_fault_its_memory_in_again():
    assert int(subprocess.check_output([sys.executable, "-c", FAULTING], cwd=ROOT)) < 100


def test_a_batch_that_would_outlast_its_share_of_the_timeout_is_skipped_before_it_starts():
    params, batches = {"channels": "8", "blocks": "1", "batches": "8,8192", "steps": "1"}, set()
    spy = Damage(torch.ops.aten.convolution, lambda out, *_: batches.add(len(out)))
    with spy, pytest.raises(Skip, match=r"one step would take .* give a longer --timeout"):
        run_case("train/cnn/group/fp32/8192", params, time_limit=0.5, selected=["a", "b"])
    assert batches == {8}
    params["batches"] = "64"
    assert measured(run_case("train/cnn/group/fp32/64", params, time_limit=600))["throughput"] > 0


def test_large_batches_are_hazards():
    sizes = (256, 1024, 4096, 8192, 16384, 1048576)
    hazardous = [size for size in sizes if hazard_of(f"train/cnn/batch/bf16/{size}")]
    assert hazardous == [4096, 8192, 16384, 1048576]
