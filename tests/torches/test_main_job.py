"""`make torches`: the job that owners run passes on conda-forge's old and new torches."""

import pytest

from apufleet.v1.result_pb2 import VERDICT_PASS, VERDICT_SKIP
from tests.support.local_runs import run_locally, verdicts_of
from tests.support.programs import conda_torch

pytestmark = pytest.mark.parametrize("version", ["2.4.1", "2.9.1", "2.14.1"])


def test_it_passes_locally(tmp_path, version):
    status, job = run_locally(tmp_path, "correctness", "benchmark", python=conda_torch(version))
    assert status == 0, job["reason"]
    assert set(verdicts_of(job).values()) == {"pass", "skip"}, job["reason"]
    assert job["attempts"][0]["fingerprint"]["components"]["torch"].startswith(version)
    assert job["tally"]["passed"] > 1200


def test_it_passes_through_a_collector(fleet, version):
    collector = fleet.collector()
    fleet.agent("host", collector, python=conda_torch(version))
    with collector.client() as client:
        (job,) = client.wait(client.submit(["correctness", "benchmark"], hosts="host"), timeout=280)
    assert {case.verdict for case in job.cases} == {VERDICT_PASS, VERDICT_SKIP}, job.reason
    assert job.tally.passed > 1200


def test_compiled_models_pass(tmp_path, version):
    for model in ("mlp", "cnn", "transformer"):
        case = f"compile/inductor/{model}/fp32"
        _, job = run_locally(tmp_path, "compile", "--case", case, python=conda_torch(version))
        assert verdicts_of(job) == {case: "pass"}, job["reason"]
