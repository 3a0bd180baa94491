"""A duration and its timeout, and the verdict and report of a burn-in."""

import re

import pytest

from apufleet import specs, verdicts
from apufleet.case_ids import LAST_LOAD, LOAD, includes
from apufleet.errors import InvalidInput
from apufleet.printing import markdown
from apufleet.printing.jobs import print_job
from apufleet.requests import build_spec
from apufleet.v1.host_pb2 import Runtime
from apufleet.v1.job_pb2 import Job
from apufleet.v1.result_pb2 import VERDICT_ERROR, CaseResult
from apufleet_agent.config.installation import BARE
from apufleet_checks import stress
from apufleet_checks.cases import Plan
from tests.support.scripted_agent import case, timing

GEMM = "matmul/bf16/4096"


def resolved(checks, provides="torch", **fields):
    runtime = Runtime(name="r", device="gpu", provides=provides)
    return specs.resolve(build_spec(checks, fields), BARE.catalogue(), [runtime])


@pytest.mark.parametrize("checks", ["soak", "burn-in"])
def test_the_timeout_follows_the_duration_and_one_that_is_too_short_is_refused(checks):
    spec = resolved(checks, params={"duration": "8h"})
    assert specs.timeout_seconds(spec) > 8 * 3600
    assert resolved(spec) == spec
    with pytest.raises(InvalidInput, match="would cut the duration short"):
        resolved(checks, params={"duration": "8h"}, timeout="8h")
    assert specs.timeout_seconds(resolved("quick", timeout=5)) == 5
    assert specs.timeout_seconds(resolved("deep", cases="matmul", timeout=5)) == 5
    with pytest.raises(InvalidInput, match="2416s or more"):
        resolved("stress", params={"duration": "12s"}, timeout=16)


def test_a_burn_in_that_cannot_load_the_host_is_refused_or_an_error():
    with pytest.raises(InvalidInput, match="stress needs torch or llama"):
        resolved("burn-in", "ollama")
    withheld = case(
        "stress/load/01", "skip", message="not run unattended while a model is resident"
    )
    assert verdicts.judge([timing(GEMM, 1e12), withheld])[0] == VERDICT_ERROR


NO_MEMORY = "needs 2,048 MiB of GPU memory, and the job's budget is 1,024 MiB"
WITHHELD = case("soak/sum", "skip", message="not run unattended while a model is resident")


@pytest.mark.parametrize(
    ("cases", "is_error"),
    [
        ([case("stress/load/01", "warn", details={"not_run": "11 later cases"})], True),
        ([case(f"stress/hot/{GEMM}", "skip", message=NO_MEMORY)], True),
        ([case("stress/hot/train/huge", "skip", message=NO_MEMORY)], False),
        ([case("soak/copy"), WITHHELD], True),
        ([WITHHELD], False),
        ([CaseResult(check="soak", device="gpu:1", verdict="VERDICT_PASS"), WITHHELD], False),
        ([case(f"stress/hot/{GEMM}", "skip", message="one call would take 9 s")], False),
    ],
)
def test_a_burn_in_or_a_soak_that_was_cut_short_is_no_pass(cases, is_error):
    assert (verdicts.judge([timing(GEMM, 1e12), *cases])[0] == VERDICT_ERROR) == is_error


def test_the_collector_knows_which_part_of_the_load_is_the_last():
    names = [f"stress/{each.name}" for each in stress.cases(Plan({"duration": 1}, False, 0))]
    assert [name for name in names if name.startswith(LOAD)][-1] == LAST_LOAD


def test_a_quarantine_covers_the_parts_of_a_burn_in_that_run_its_case():
    assert includes(f"stress/hot/{GEMM}", GEMM)
    assert includes("stress/load/03", "soak/sum/fp32")
    assert includes(f"stress/hot/{GEMM}", "soak/sum/fp32")
    assert not includes("stress/load/03", GEMM)


def test_the_report_has_the_sensors_and_each_speed_cold_hot_and_beside_the_peers(capsys):
    sensors = {
        "samples": 50,
        "temperature_celsius": {"maximum": 97},
        "clock_hertz": {"mean": 2.1e9},
        "throttling": [{"reason": "thm_gfx", "ratio": 0.4}],
    }
    load = case("stress/load/01", seconds=300, telemetry=sensors)
    cold, hot = timing(GEMM, 30e12), timing(f"stress/hot/{GEMM}", 24e12)
    cold.peer_value = 40e12
    job = Job(cases=[cold, load, hot], attempts=[{}], verdict="VERDICT_PASS")
    for celsius in (71, 84, 85):
        job.peer_loads.add(temperature_celsius={"maximum": celsius})
    print_job(job)
    for text in (capsys.readouterr().out, markdown.report([job])):
        for said in ("97", "2.1 GHz", "the GPU's heat", "20 % slower", "25 % slower"):
            assert said in text
        assert re.search(r"3 peers\W+84 ", text)
