"""`qualify` on real torches and their real timings."""

from apufleet.v1.qualification_pb2 import DECISION_GO
from tests.support.programs import conda_torch


def test_a_torch_is_a_go_against_itself_and_an_old_one_is_compared_in_full(fleet, tmp_path):
    new, old = conda_torch("2.9.1"), conda_torch("2.4.1")
    (config := tmp_path / "agent.toml").write_text(
        f'runtimes.same = {{python = "{new}", trial = true}}\n'
        f'runtimes.old = {{python = "{old}", trial = true}}\n'
    )
    collector = fleet.collector()
    fleet.agent("host", collector, "--config", config, python=new)
    asked = {"hosts": "host", "checks": ["numerics", "matmul"], "now": True}
    with collector.client() as client:
        same = client.qualify("same", max_slowdown=0.2, **asked)
        other = client.qualify("default", against="old", rounds=3, **asked)
    assert same.decision == DECISION_GO, same.remarks
    changes = {each.component: (each.before, each.after) for each in other.hosts[0].stack_changes}
    assert [version[:5] for version in changes["torch"]] == ["2.4.1", "2.9.1"]
    assert not {each.kind for each in other.remarks} & {"broke", "not_run", "little_in_common"}
