"""Specs and their parameters, against a small catalogue."""

import pytest

from apufleet import specs
from apufleet.errors import InvalidInput
from apufleet.v1 import check_pb2
from apufleet.v1.check_pb2 import Catalogue, Check, Parameter, Suite, Variable
from apufleet.v1.host_pb2 import Runtime
from apufleet.v1.job_pb2 import JobSpec
from tests.support.scripted_agent import MIXED, llama

SIZES = Parameter(
    name="sizes",
    type=check_pb2.PARAMETER_TYPE_INTEGER,
    many=True,
    minimum=1,
    maximum=4096,
    gpu_default="4096",
    cpu_default="64",
)
OTHERS = [
    Parameter(name="dtype", type=check_pb2.PARAMETER_TYPE_CHOICE, choices=["fp32", "bf16"]),
    Parameter(name="buffer", type=check_pb2.PARAMETER_TYPE_SIZE, minimum=1024),
    Parameter(name="length", type=check_pb2.PARAMETER_TYPE_DURATION, maximum=60),
]
CATALOGUE = Catalogue(
    checks=[
        Check(name="probe"),
        Check(name="copy", parameters=[SIZES, *OTHERS]),
        Check(name="matmul", parameters=[SIZES]),
    ],
    suites=[Suite(name="quick", checks=["probe", "matmul"], brief=True)],
    variables=[Variable(name="SDMA", pattern="[01]", example="0")],
)
RUNTIMES = [Runtime(name="rocm", device="gpu"), Runtime(name="plain", device="cpu")]


def resolve(*checks, **fields):
    return specs.resolve(JobSpec(checks=checks, **fields), CATALOGUE, RUNTIMES)


def steps(*checks, **fields):
    return specs.steps(resolve(*checks, **fields), CATALOGUE)


def test_what_is_unset_is_filled_in():
    spec = resolve("probe")
    assert (spec.runtime, list(spec.devices), spec.timeout.seconds) == ("rocm", ["gpu"], 600)
    assert len({resolve("probe").seed for _ in range(5)}) > 1
    assert resolve("probe", seed=0).seed == 0
    assert list(resolve("probe", runtime="plain").devices) == ["cpu"]


def test_checks_run_once_in_catalogue_order_and_in_full_when_named():
    found = [(step.check, step.brief) for step in steps("matmul", "quick", "copy")]
    assert found == [("probe", True), ("copy", False), ("matmul", False)]


def test_each_variant_runs_on_each_device_over_the_common_variables():
    variants = [{}, {"env": {"SDMA": "0"}}]
    found = steps("matmul", devices=["gpu", "gpu:1", "cpu"], env={"SDMA": "1"}, variants=variants)
    assert [(s.variant, s.device, s.env["SDMA"], s.params["sizes"]) for s in found] == [
        ("default", "gpu", "1", [4096]),
        ("default", "cpu", "1", [64]),
        ("SDMA=0", "gpu", "0", [4096]),
        ("SDMA=0", "cpu", "0", [64]),
    ]


def test_parameters_are_typed_and_a_qualified_key_wins():
    params = {"sizes": "[8, 16, 8]", "matmul.sizes": "32", "dtype": "BF16", "buffer": "2KiB"}
    copy, matmul = steps("copy", "matmul", params=params)
    assert copy.params == {"sizes": [8, 16], "dtype": "bf16", "buffer": 2048, "length": None}
    assert matmul.params == {"sizes": [32]}


def test_the_time_limit_covers_every_step():
    spec = resolve("quick", devices=["gpu", "cpu"], timeout={"seconds": 1000})
    assert specs.time_limit(spec, CATALOGUE) > 4 * 1000


def shares(*checks, runtime="all", second="vulkan", **fields):
    runtimes = [Runtime(name="rocm", device="gpu"), llama(second)]
    found = specs.resolve_each(JobSpec(checks=checks, runtime=runtime, **fields), MIXED, runtimes)
    return {each.runtime: [step.check for step in specs.steps(each, MIXED)] for each in found}


def test_all_gives_each_runtime_what_it_can_run():
    both = {"rocm": ["probe", "matmul"], "vulkan": ["probe", "llm"]}
    assert shares("quick") == shares("quick", runtime="*") == both
    assert shares("matmul", "llm", params={"sizes": "8"}) == {"rocm": ["matmul"], "vulkan": ["llm"]}
    assert shares("llm") == shares("llm", runtime="") == {"vulkan": ["llm"]}
    assert list(shares("quick", cases=["matmul/bf16/*"])) == ["rocm"]
    assert list(shares("quick", cases=["bf16/*"])) == ["rocm", "vulkan"]


def test_a_runtime_that_is_named_all_keeps_its_meaning():
    assert list(shares("quick", second="all")) == ["all"]
    assert list(shares("quick", runtime="*", second="all")) == ["rocm", "all"]


def test_all_refuses_what_no_runtime_can_use():
    with pytest.raises(
        InvalidInput, match=r"llm needs llama\.cpp, and runtime rocm provides torch"
    ):
        specs.resolve_each(JobSpec(checks=["llm"], runtime="all"), MIXED, RUNTIMES)
    with pytest.raises(InvalidInput, match="did you mean 'sizes'"):
        shares("matmul", "llm", params={"size": "8"})


@pytest.mark.parametrize(
    ("checks", "fields", "cause"),
    [
        ([], {}, "at least one check"),
        (["matmull"], {}, "did you mean 'matmul'"),
        (["probe"], {"runtime": "rocn"}, "did you mean 'rocm'"),
        (["probe"], {"devices": ["cuda"]}, "unknown device 'cuda'"),
        (["probe"], {"params": {"sizes": "1"}}, "probe takes none"),
        (["matmul"], {"params": {"size": "1"}}, "did you mean 'sizes'"),
        (["matmul"], {"params": {"sizes": "0"}}, "out of range; give 1 to 4096"),
        (["matmul"], {"params": {"sizes": "4097"}}, "out of range"),
        (["matmul"], {"params": {"sizes": "1,024"}}, "not a whole number"),
        (["matmul"], {"params": {"sizes": ""}}, "give 1 to 64 values"),
        (["copy"], {"params": {"dtype": "bf17"}}, "did you mean 'bf16'"),
        (["copy"], {"params": {"buffer": "1"}}, "give 1 KiB or more"),
        (["copy"], {"params": {"length": "2m"}}, "give 0 s to 1m"),
        (["probe"], {"env": {"LD_PRELOAD": "x"}}, "may set only"),
        (["probe"], {"env": {"SDMA": "1\n"}}, "SDMA cannot be"),
        (["probe"], {"variants": [{"env": {"PATH": ""}}]}, "may set only"),
        (["probe"], {"variants": [{}, {}]}, "given twice"),
        (["probe"], {"cases": [""]}, "case pattern"),
        (["probe"], {"timeout": {"seconds": 0}}, "timeout must be"),
        (["probe"], {"timeout": {"seconds": -5}}, "timeout must be"),
    ],
)
def test_a_bad_spec_is_refused_with_its_cause(checks, fields, cause):
    with pytest.raises(InvalidInput, match=cause):
        resolve(*checks, **fields)
