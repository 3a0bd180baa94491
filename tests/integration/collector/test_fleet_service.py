"""The operators' API as any gRPC client sees it."""

import json
import subprocess

import grpc
import pytest
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.support.programs import program
from tests.support.scripted_agent import case


def refusal(operator, method, **fields):
    with pytest.raises(grpc.RpcError) as caught:  # noqa: PT012
        answer = operator.call(method, **fields)
        if method == "WatchJobs":
            next(answer)
    return caught.value


def test_grpcurl_describes_submits_and_reads(fleet, script):
    grpcurl = program("grpcurl")
    collector = fleet.collector()

    def ask(*arguments, data=None):
        command = [grpcurl, "-plaintext", *(["-d", json.dumps(data)] if data else [])]
        return subprocess.check_output([*command, collector.address, *arguments], text=True)

    assert {"apufleet.v1.FleetService", "grpc.health.v1.Health"} <= set(ask("list").split())
    assert "// Queues one job for each selected host" in ask("describe", "apufleet.v1.FleetService")
    assert "// Stable across runs" in ask("describe", "apufleet.v1.CaseResult")
    assert json.loads(ask("grpc.health.v1.Health/Check")) == {"status": "SERVING"}

    agent = script.agent(collector, "halo")
    request = {"spec": {"checks": ["quick"]}, "hosts": {"all": True}}
    [job] = json.loads(ask("apufleet.v1.FleetService/SubmitJobs", data=request))["jobs"]
    agent.report(agent.accept().key, case("probe/a"))
    job = json.loads(ask("apufleet.v1.FleetService/GetJob", data={"id": job["id"]}))["job"]
    assert (job["verdict"], job["cases"][0]["id"]) == ("VERDICT_PASS", "probe/a")


def test_refusals_have_canonical_codes(fleet, script):
    collector = fleet.collector()
    operator = script.operator(collector)
    agent = script.agent(collector, "halo")
    [job] = operator.submit(request_id="used")
    agent.report(agent.accept().key)
    valid = {"spec": {"checks": ["quick"]}, "hosts": {"names": ["halo"]}}
    expected = {
        StatusCode.NOT_FOUND: [
            ("GetHost", {"name": "hallo"}),
            ("ListChecks", {"host": "hallo"}),
            ("ListJobs", {"host": "hallo"}),
            ("GetJob", {"id": "none"}),
            ("WatchJobs", {"ids": [job.id, "none"]}),
            ("SubmitJobs", valid | {"hosts": {"names": ["hallo"]}}),
        ],
        StatusCode.INVALID_ARGUMENT: [
            ("GetJob", {}),
            ("ListJobs", {"states": [99]}),
            ("ListJobs", {"page_token": "é"}),
            ("SubmitJobs", {}),
            ("SubmitJobs", valid | {"deadline": {"seconds": -1}}),
            ("SubmitJobs", valid | {"deadline": {"seconds": 2**62}}),
            ("SubmitJobs", valid | {"spec": {"checks": ["quick"], "timeout": {"seconds": 2**62}}}),
            ("SubmitJobs", valid | {"spec": {"checks": ["quick"], "params": {"sizes": "0"}}}),
        ],
        StatusCode.ALREADY_EXISTS: [("SubmitJobs", valid | {"request_id": "used"})],
        StatusCode.FAILED_PRECONDITION: [("CancelJob", {"id": job.id})],
    }
    for code, calls in expected.items():
        for method, fields in calls:
            assert refusal(operator, method, **fields).code() == code, (method, fields)

    health = health_pb2_grpc.HealthStub(operator.channel)
    for service in ("", "apufleet.v1.FleetService", "apufleet.v1.AgentService"):
        answer = health.Check(health_pb2.HealthCheckRequest(service=service), timeout=60)
        assert answer.status == answer.SERVING


def test_any_text_in_any_field_gets_a_clear_refusal(fleet, script, database_url):
    collector = fleet.collector("--db", database_url)
    operator = script.operator(collector)
    script.agent(collector, "halo")
    valid = {"spec": {"checks": ["quick"]}, "hosts": {"all": True}}
    for text in ("a\0b", "😀" * 20_000, "x" * (5 << 20)):
        specs = [
            {"checks": [text]},
            {"runtime": text},
            {"devices": [text]},
            {"cases": [text]},
            {"params": {text: "1"}},
            {"params": {"sizes": text}},
            {"env": {"HSA_ENABLE_SDMA": text}},
            {"variants": [{"env": {text: "1"}}]},
        ]
        for method, fields in [
            ("ListHosts", {"labels": {"rack": text}}),
            ("ListHosts", {"page_token": text}),
            ("GetHost", {"name": text}),
            ("ListChecks", {"host": text}),
            ("GetJob", {"id": text}),
            ("ListJobs", {"host": text}),
            ("ListJobs", {"page_token": text}),
            ("WatchJobs", {"ids": [text]}),
            ("CancelJob", {"id": text}),
            ("SubmitJobs", valid | {"request_id": text}),
            ("SubmitJobs", valid | {"hosts": {"names": [text]}}),
            ("SubmitJobs", valid | {"hosts": {"labels": {text: "1"}}}),
            *(("SubmitJobs", valid | {"spec": valid["spec"] | spec}) for spec in specs),
        ]:
            error = refusal(operator, method, **fields)
            assert error.code() in (StatusCode.INVALID_ARGUMENT, StatusCode.NOT_FOUND), error
    assert not operator.call("ListJobs").jobs
