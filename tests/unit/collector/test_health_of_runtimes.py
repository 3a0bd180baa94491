"""The health of hosts whose runtimes can run different checks, as agent and collector judge it."""

from apufleet_collector.findings import triage
from apufleet_collector.views import fleet, health_facts
from tests.support.health_model import MIXED, Host, result
from tests.support.scripted_agent import LLAMA, llama, schedule


def commands(host):
    return [each.command.removesuffix(" --host halo --now --wait") for each in host.reasons()]


def test_a_host_is_healthy_once_quick_has_passed_in_each_runtime(store):
    host = Host(store, catalogue=MIXED, others=[llama()])
    host.run()
    assert commands(host) == ["apufleet submit quick --runtime vulkan"]
    assert host.reasons()[0].checks == ["probe", "llm"]
    host.run(runtime="vulkan")
    assert host.health() == "healthy"
    host.run(runtime="vulkan", fates={"llm/dense": "fail"})
    assert host.health() == "failing own_failure"
    with store.database.reading() as db:
        found = health_facts.runnable(db, [host.epoch.host_id], "vulkan")
    assert found == {"halo": {"probe", "llm"}}


def test_a_schedule_asks_of_each_runtime_what_it_can_run(store):
    host = Host(store, catalogue=MIXED, others=[llama()])
    host.run()
    host.run(runtime="vulkan")
    store.apply(schedule(spec={"checks": ["numerics", "llm"], "runtime": "all"}, required=True))
    assert commands(host) == [
        "apufleet submit numerics --runtime default --device cpu",
        "apufleet submit llm --runtime vulkan --device cpu",
    ]
    host.run("numerics")
    host.run("correctness", runtime="vulkan")
    assert host.health() == "healthy"


def test_a_runtime_that_turns_from_torch_to_llama_cpp_leaves_torchs_results_behind(store):
    host = Host(store, catalogue=MIXED)
    host.run(fates={"numerics/add": "fail"})
    host.connect("v", provides=LLAMA)
    assert host.health() == "untested untested"
    host.run()
    assert host.health() == "healthy"
    with store.database.reading() as db:
        assert {each.check for each in fleet.verdicts(db)} == {"probe", "llm"}


def test_torch_is_no_evidence_about_llama_cpp_under_the_same_name(store):
    own = Host(store, stack="v", catalogue=MIXED, provides=LLAMA)
    for name, stack, provides in (("twin", "v", LLAMA), ("other", "a", "torch")):
        peer = Host(store, name, stack, catalogue=MIXED, provides=provides)
        peer.end(peer.start("probe"), result("probe/device", "fail"))
    own.run(fates={"probe/device": "fail"})
    [found] = [each.attribution for each in store.read(triage.unended) if each.host == "halo"]
    assert (found.same_build_affected, found.other_builds) == (1, 0)
