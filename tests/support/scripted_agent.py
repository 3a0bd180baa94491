"""An agent that runs nothing and says what a test tells it to, over real gRPC."""

import queue
import threading

import grpc
import pytest

from apufleet.tokens import Secret
from apufleet.v1 import agent_pb2, check_pb2, fleet_pb2, host_pb2, job_pb2, result_pb2, schedule_pb2
from apufleet.v1.agent_pb2_grpc import AgentServiceStub
from apufleet.v1.fleet_pb2_grpc import FleetServiceStub

TIMEOUT = 60
_OPTIONS = [
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
]
CATALOGUE = check_pb2.Catalogue(
    checks=[
        check_pb2.Check(name="probe"),
        check_pb2.Check(
            name="matmul",
            parameters=[
                check_pb2.Parameter(
                    name="sizes",
                    type=check_pb2.PARAMETER_TYPE_INTEGER,
                    many=True,
                    minimum=1,
                    maximum=16384,
                )
            ],
        ),
    ],
    suites=[check_pb2.Suite(name="quick", checks=["probe", "matmul"], brief=True)],
    variables=[check_pb2.Variable(name="HSA_ENABLE_SDMA", pattern="[01]", example="0")],
)
LLAMA = "llama.cpp"
# For hosts that have llama.cpp too.
MIXED = check_pb2.Catalogue(
    checks=[
        check_pb2.Check(name="probe", needs=["torch", LLAMA]),
        CATALOGUE.checks[1],
        check_pb2.Check(name="llm", needs=[LLAMA]),
    ],
    suites=[check_pb2.Suite(name="quick", checks=["probe", "matmul", "llm"], brief=True)],
)


def fingerprint(digest):
    """A word is a stack that differs from others in its kernel. A dict gives all components."""
    if isinstance(digest, dict):
        return host_pb2.Fingerprint(digest=str(sorted(digest.items())), components=digest)
    return host_pb2.Fingerprint(digest=digest, components={"kernel": f"kernel-{digest}"})


def llama(name="vulkan", stack="v", **fields):
    found = fingerprint(stack) if stack else None
    return host_pb2.Runtime(name=name, device="cpu", provides=LLAMA, fingerprint=found, **fields)


def hello(
    name,
    *,
    agent_id=None,
    instance="first",
    labels=None,
    attempts=(),
    runtime="default",
    catalogue=CATALOGUE,
    stack="a",
    problem="",
    provides="",
    others=(),
):
    """`others` has the runtimes after the first."""
    found = fingerprint(stack) if stack else None
    runtimes = [host_pb2.Runtime(name=runtime, device="cpu", fingerprint=found, problem=problem)]
    runtimes[0].provides = provides
    return agent_pb2.Hello(
        host=host_pb2.Host(name=name, labels=labels, runtimes=[*runtimes, *others]),
        agent_id=f"id-{name}" if agent_id is None else agent_id,
        instance=instance,
        catalogue=catalogue,
        attempts=attempts,
    )


def case(name, verdict="pass", **fields):
    return result_pb2.CaseResult(
        check=name.partition("/")[0],
        id=name,
        device="cpu",
        verdict=f"VERDICT_{verdict.upper()}",
        **fields,
    )


def timing(name, value, conditions="clean", better="higher", **fields):
    main = {"name": "throughput", "value": value, "unit": "FLOP/s"}
    main["better"] = f"BETTER_{better.upper()}"
    fields = {"definition": "v1", "conditions": f"CONDITIONS_{conditions.upper()}", **fields}
    return case(name, measurements=[main], **fields)


def report(key, *cases, outcome="completed", reason="", stack="a", **fields):
    attempt = job_pb2.Attempt(
        outcome=f"ATTEMPT_OUTCOME_{outcome.upper()}",
        reason=reason,
        seconds=1.5,
        fingerprint=fingerprint(stack) if stack else None,
        **fields,
    )
    return agent_pb2.AttemptReport(key=key, attempt=attempt, cases=cases)


def submission(*names, labels=None, spec=None, **fields):
    """A request for the named or labelled hosts, or else for all."""
    selector = fleet_pb2.HostSelector(names=names, labels=labels, all=not names and not labels)
    spec = job_pb2.JobSpec(**{"checks": ["quick"], **(spec or {})})
    return fleet_pb2.SubmitJobsRequest(spec=spec, hosts=selector, **fields)


def schedule(name="nightly", **fields):
    return schedule_pb2.Schedule(name=name, **{"spec": {"checks": ["quick"]}, **fields})


def _channel(collector, token=None):
    if collector.secure:
        return secure_channel(collector, token or collector.admin_token)
    return grpc.insecure_channel(collector.address, _OPTIONS)


def secure_channel(collector, token=None):
    credentials = grpc.ssl_channel_credentials((collector.state_dir / "ca.crt").read_bytes())
    if token:
        carried = grpc.access_token_call_credentials(token)
        credentials = grpc.composite_channel_credentials(credentials, carried)
    return grpc.secure_channel(collector.address, credentials, _OPTIONS)


def enrol(collector, name, credential=None):
    """The credential of a host that has just joined."""
    credential = credential or Secret.make()
    request = agent_pb2.EnrollRequest(
        host=name, token_id=credential.id, secret_hash=credential.hash
    )
    with secure_channel(collector, collector.token()) as channel:
        AgentServiceStub(channel).Enroll(request, timeout=TIMEOUT)
    return credential.reveal()


class ScriptedAgent:
    def __init__(self, channel):
        self._channel = channel
        self._outbox = queue.SimpleQueue()
        self._inbox = queue.SimpleQueue()
        self.told = []
        self._call = AgentServiceStub(self._channel).Connect(iter(self._outbox.get, None))
        threading.Thread(target=self._read, daemon=True).start()

    def send(self, **body):
        self._outbox.put(agent_pb2.ConnectRequest(**body))

    def expect(self, kind):
        """The next message, which must be of this kind. Raises the error that ends the stream."""
        message = self._inbox.get(timeout=TIMEOUT)
        if isinstance(message, Exception):
            raise message
        assert message.WhichOneof("body") == kind, message
        return getattr(message, kind)

    def ending(self):
        """The error with which the stream ends, with no message before it."""
        error = self._inbox.get(timeout=TIMEOUT)
        assert isinstance(error, grpc.RpcError), error
        return error

    def status(self, ready=True, reason="", **fields):
        self.send(status=agent_pb2.AgentStatus(ready=ready, reason=reason, **fields))

    def accept(self):
        offer = self.expect("offer")
        self.send(offer_reply=agent_pb2.OfferReply(key=offer.key, accepted=True))
        self.status(False, "running a job")
        return offer

    def report(self, key, *cases, **attempt):
        self.send(report=report(key, *cases, **attempt))
        ack = self.expect("report_ack")
        assert ack.key == key
        return ack

    def sync(self):
        """Wait until the collector has handled all that was sent. It must have sent nothing."""
        assert self.report(agent_pb2.AttemptKey(job_id="none")).refusal

    def close(self):
        self._call.cancel()
        self._outbox.put(None)
        self._channel.close()

    def _read(self):
        try:
            for message in self._call:
                # These come at times of their own.
                if message.WhichOneof("body") in ("failing", "health_record"):
                    self.told.append(message)
                else:
                    self._inbox.put(message)
            self._inbox.put(EOFError("the collector closed the stream"))
        except grpc.RpcError as error:
            self._inbox.put(error)


class Operator:
    """FleetService with no client library in between."""

    def __init__(self, collector):
        self.channel = _channel(collector)
        self.stub = FleetServiceStub(self.channel)

    def call(self, method, **fields):
        request = getattr(fleet_pb2, f"{method}Request")(**fields)
        return getattr(self.stub, method)(request, timeout=TIMEOUT)

    def submit(self, *names, **options):
        return self.stub.SubmitJobs(submission(*names, **options), timeout=TIMEOUT).jobs

    def job(self, job_id):
        return self.call("GetJob", id=job_id).job

    def host(self, name):
        return self.call("GetHost", name=name).host

    def close(self):
        self.channel.close()


class Script:
    """Opens scripted agents and operators on a collector, and closes them after the test."""

    def __init__(self):
        self.opened = []

    def stream(self, collector, token=None):
        self.opened.append(ScriptedAgent(_channel(collector, token)))
        return self.opened[-1]

    def agent(self, collector, name, *, ready=True, **introduction):
        agent = self.stream(collector, enrol(collector, name) if collector.secure else None)
        agent.send(hello=hello(name, **introduction))
        agent.welcome = agent.expect("welcome")
        if ready:
            agent.status()
        return agent

    def operator(self, collector):
        self.opened.append(Operator(collector))
        return self.opened[-1]


@pytest.fixture
def script():
    script = Script()
    yield script
    for each in script.opened:
        each.close()
