"""TLS, tokens and roles, on a real collector."""

import base64
import stat
from pathlib import Path

import grpc
import pytest
from google.protobuf import descriptor_pool
from grpc import StatusCode
from grpc_health.v1 import health_pb2  # noqa: F401
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from apufleet import trust
from apufleet.errors import Denied, InvalidInput, Unauthenticated, Unavailable
from apufleet.names import parse_address
from apufleet.tokens import Secret
from apufleet.v1 import agent_pb2
from apufleet.v1.agent_pb2_grpc import AgentServiceStub
from apufleet_collector.access import setup
from apufleet_collector.db import urls
from apufleet_collector.db.database import opened
from apufleet_collector.rpc.permissions import RULES
from apufleet_collector.web import app
from tests.support import private_ca
from tests.support.fleet import Collector, Fleet, run
from tests.support.scripted_agent import enrol, hello, secure_channel

ROLES = ("admin", "submitter", "viewer", "agent", "join")
READERS = {"admin", "submitter", "viewer"}
# Written out apart from the rules. Any other call that changes nothing is for READERS.
ALLOWED = {
    "Check": {*ROLES, "none", "forged"},
    "Connect": {"agent"},
    "Enroll": {"join"},
    **dict.fromkeys(["List", "Watch", "ServerReflectionInfo"], READERS),
    **dict.fromkeys(["SubmitJobs", "CancelJob", "RunSchedule"], READERS - {"viewer"}),
    "AcknowledgeFinding": READERS - {"viewer"},
    **{name: {"admin"} for name in ("ListTokens", "ListChanges")},
}


@pytest.fixture(scope="module")
def collector(tmp_path_factory):
    fleet = Fleet(tmp_path_factory.mktemp("access"))
    yield fleet.collector(secure=True)
    fleet.close()


@pytest.fixture(scope="module")
def tokens(collector):
    made = {role: collector.token(role) for role in ROLES if role != "agent"}
    forged = Secret(Secret.parse(made["admin"]).id, "0" * 48).reveal()
    return made | {"agent": enrol(collector, "walker"), "none": "", "forged": forged}


def served_methods(channel, token):
    """By path, from the server's own reflection, so that a new service is not missed."""
    asked = iter([reflection_pb2.ServerReflectionRequest(list_services="")])
    stub = reflection_pb2_grpc.ServerReflectionStub(channel)
    [answer] = stub.ServerReflectionInfo(asked, metadata=[("authorization", f"Bearer {token}")])
    names = [service.name for service in answer.list_services_response.service]
    services = map(descriptor_pool.Default().FindServiceByName, names)
    return {f"/{each.full_name}/{m.name}": m for each in services for m in each.methods}


def outcome(channel, path, token):
    """With a request that any method can parse: an empty one, or a watch of an unknown job."""
    metadata = [("authorization", f"Bearer {token}")] if token else []
    request = b"\n\1x" if path.endswith("/WatchJobs") else b""
    call = channel.stream_stream(path)(iter([request]), metadata=metadata, timeout=30)
    try:
        next(call, None)
    except grpc.RpcError as error:
        return error.code()
    finally:
        call.cancel()
    return StatusCode.OK


def test_every_rpc_with_every_role(collector, tokens):
    with secure_channel(collector) as channel:
        methods = served_methods(channel, tokens["viewer"])
        assert methods.keys() == RULES.keys()
        for path, method in methods.items():
            options = method.GetOptions()
            reads = options.idempotency_level == options.NO_SIDE_EFFECTS
            allowed = ALLOWED.get(method.name, READERS if reads else {"admin"})
            for role, token in tokens.items():
                code = outcome(channel, path, token)
                refusal = (
                    StatusCode.PERMISSION_DENIED if role in ROLES else StatusCode.UNAUTHENTICATED
                )
                if role in allowed:
                    # gRPC's health service describes a List that it does not implement.
                    answered = code.name in ("OK", "INVALID_ARGUMENT", "NOT_FOUND")
                    # This collector has no receiver to test.
                    answered |= (method.name, code.name) == ("TestReceivers", "FAILED_PRECONDITION")
                    assert answered or (method.name == "List" and code != refusal), (path, role)
                else:
                    assert code == refusal, (path, role)


def test_every_route_with_every_role(collector, tokens):
    paths = [route.path for route in app.build(None, app.Settings(*[None] * 8)).routes]
    assert "/metrics" in paths
    for path in [*paths, "/no-such-page"]:
        for role, token in tokens.items():
            status, _ = collector.get(path.replace("{", "").replace("}", ""), token)
            if path == "/healthz" or role in READERS:
                assert status in (200, 404), (path, role)
            else:
                assert status == (403 if role in ROLES and path != "/sign-in" else 401), (
                    path,
                    role,
                )
    browser = base64.b64encode(f"anyone:{tokens['viewer']}".encode()).decode()
    assert collector.get("/metrics", "", {"Authorization": f"Basic {browser}"})[0] == 200


def test_secrets_are_private_hashed_and_never_logged(collector, tokens):
    files = list(collector.state_dir.iterdir())
    assert {"admin.token", "ca.crt", "collector.db"} <= {file.name for file in files}
    assert {stat.S_IMODE(file.stat().st_mode) for file in files} == {0o600}
    stored = b"".join(file.read_bytes() for file in files if ".db" in file.name)
    for token in (collector.admin_token, *map(tokens.get, ROLES)):
        assert Secret.parse(token).id.encode() in stored
        assert Secret.parse(token).value.encode() not in stored + collector.log.encode()


def test_an_agent_speaks_only_for_its_own_host(collector, tokens, script):
    agent = script.stream(collector, tokens["agent"])
    agent.send(hello=hello("another"))
    assert agent.ending().code() == StatusCode.PERMISSION_DENIED


def test_enrolling_can_be_repeated_but_not_by_a_second_machine(collector):
    credential = enrol(collector, "twice")
    assert enrol(collector, "twice", Secret.parse(credential)) == credential
    with pytest.raises(grpc.RpcError, match="another machine has joined as twice"):
        enrol(collector, "twice")
    with secure_channel(collector, collector.token()) as channel, pytest.raises(grpc.RpcError):
        AgentServiceStub(channel).Enroll(agent_pb2.EnrollRequest(host="x", token_id="\0"))


def test_revoking_and_expiry_end_open_streams(collector, script):
    agent = script.agent(collector, "revoked")
    with collector.client() as admin:
        admin.revoke_token(host="revoked")
    assert agent.ending().code() == StatusCode.UNAUTHENTICATED
    with collector.client(collector.token("viewer", lifetime=2)) as viewer:
        with pytest.raises(Unauthenticated, match="expired"):
            list(viewer.watch(timeout=60))
        with pytest.raises(Unauthenticated, match="expired at"):
            viewer.checks()


def test_jobs_and_changes_record_who_made_them(collector, script):
    script.agent(collector, "recorded", ready=False)
    ci, other = (collector.client(collector.token("submitter", name=n)) for n in ("ci", "other"))
    with ci, other, collector.client() as admin:
        [job] = ci.submit("quick", hosts="recorded")
        assert job.created_by == "ci"
        with pytest.raises(Denied, match="only an admin"):
            other.cancel(job)
        ci.cancel(job)
        assert [each.method for each in admin.changes(actor="ci")] == ["CancelJob", "SubmitJobs"]
        assert list(admin.changes(actor="other")) == []


def test_submitters_share_their_jobs_only_by_a_name_that_they_were_given(collector, script):
    script.agent(collector, "shared", ready=False)
    tokens = [collector.token("submitter", name=name) for name in ("", "", "team", "team")]
    one, other, old, new = map(collector.client, tokens)
    with one, other, old, new:
        [job] = one.submit("quick", hosts="shared")
        with pytest.raises(Denied, match="only an admin"):
            other.cancel(job)
        assert one.cancel(job).id == job.id
        assert new.cancel(old.submit("quick", hosts="shared")[0]).created_by == "team"


def test_a_token_is_not_sent_to_a_server_with_another_ca(collector):
    real = Secret.parse(collector.admin_token)
    elsewhere = Secret(real.id, real.value, "o" + "a" * 52)
    with collector.client(elsewhere) as client, pytest.raises(Denied, match="another CA"):
        client.checks()


def test_a_host_joins_with_one_token_and_can_be_readmitted(collector, fleet, tmp_path):
    # The CLI finds the admin token of a collector on its own machine.
    local = {
        "APUFLEET_STATE_DIR": str(collector.state_dir),
        "APUFLEET_COLLECTOR": collector.address,
    }
    join = run("apufleet", "tokens", "create", env=local).stdout
    (token_file := tmp_path / "join").write_text(join)
    link = ("--collector", collector.address, "--token-file", token_file)
    first = fleet.agent("halo", None, *link, python=None)
    first.wait_for_log("connected to")
    assert stat.S_IMODE((first.state_dir / "credentials/halo").stat().st_mode) == 0o600

    second = fleet.agent("twin", None, *link, "--name", "halo", python=None)
    second.wait_for_log("another machine has joined as halo")
    first.kill()
    assert run("apufleet", "readmit", "halo", env=local).returncode == 0
    second.wait_for_log("connected to")

    second.stop()
    token_file.write_text(Secret.make("o" + "a" * 52).reveal())
    second.start()
    second.wait_for_log("connected to")
    second.stop()
    token_file.unlink()
    second.start()
    second.wait_for_log("connected to")
    assert Secret.parse(join).value not in first.log_path.read_text() + second.log_path.read_text()


def test_the_operators_own_certificate(fleet, tmp_path):
    files = private_ca.write(tmp_path, "localhost")
    options = [f"--tls-{name}={path}" for name, path in files.items()]
    wrong = run(
        "apufleet-collector", "serve", "--state-dir", tmp_path, *options, f"--tls-key={files['ca']}"
    )
    assert (wrong.returncode, "holds no private key" in wrong.stderr) == (2, True)

    collector = fleet.collector(*options, secure=True)
    viewer = Secret.parse(collector.token("viewer"))
    with collector.client(viewer) as by_address, pytest.raises(Unavailable, match="another name"):
        by_address.checks()
    collector.address = collector.address.replace("127.0.0.1", "localhost")
    with collector.client(viewer) as by_name:
        assert list(by_name.hosts()) == []
    trusted = trust.establish(parse_address(collector.address, 0), viewer.pin, None)
    assert trusted.roots == files["ca"].read_bytes()


def test_a_wrong_database_does_not_cost_the_admin_token(tmp_path):
    anywhere = parse_address("127.0.0.1:0", 0)
    tokens = []
    for name in ("right", "wrong", "right"):
        url = urls.sqlite(tmp_path / name)
        with opened(url) as database:
            setup.prepare(
                database, app.Settings(anywhere, anywhere, tmp_path, url, False, None, (), ())
            )
        tokens.append((tmp_path / "admin.token").read_text())
    assert tokens[0] == tokens[2] != tokens[1]


def test_a_token_in_place_of_its_file_is_not_repeated():
    token = Secret.make()
    with pytest.raises(InvalidInput, match="use --token") as refusal:
        Secret.read(Path(token.reveal()))
    assert token.value not in str(refusal.value)


def test_insecure_http_answers_only_to_a_loopback_name(fleet):
    collector = fleet.collector()
    assert collector.get("/metrics", headers={"Host": "rebound.example"})[0] == 403
    assert collector.get("/metrics", headers={"Host": "localhost:1"})[0] == 200


def test_collectors_that_start_together_share_one_ca_and_an_agent_fails_over(fleet, postgres):
    url = postgres.new_database()
    collectors = [Collector(fleet.directory / name, ["--db", url]) for name in "ab"]
    for each in collectors:
        each.secure = True
        fleet.daemons.append(each)
        each.launch()
    for each in collectors:
        each.wait_until_serving()
    [token_file] = fleet.directory.glob("*/state/admin.token")
    assert len({(each.state_dir / "ca.crt").read_text() for each in collectors}) == 1
    for each in collectors:
        each.token_file = token_file
    with collectors[0].client() as client:
        assert len(list(client.tokens())) == 1

    addresses = {each.address: each for each in collectors}
    link = ("--collector", ",".join(addresses), "--token", collectors[1].token())
    agent = fleet.agent("halo", None, *link, python=None)
    addresses.pop(agent.wait_for_log(r"connected to the collector at (\S+)")[1]).kill()
    [other] = addresses.values()
    agent.wait_for_log(f"connected to the collector at {other.address}")
    fresh = run("apufleet-collector", "admin-token", "--db", url, "--state-dir", fleet.directory)
    with other.client(fresh.stdout) as client:
        assert client.host("halo").online
