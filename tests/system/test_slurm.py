"""The prolog and the epilog, with the shipped settings, on a cluster of one node."""

import pytest

from tests.support.manual import block_with

CLUSTER = """
ClusterName=test
SlurmctldHost=halo(127.0.0.1)
SlurmUser=root
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
MailProg=/bin/true
MessageTimeout=60
StateSaveLocation=/var/spool/slurmctld
SlurmdSpoolDir=/var/spool/slurmd
SlurmdParameters=config_overrides
NodeName=halo NodeAddr=127.0.0.1 CPUs=1
PartitionName=all Nodes=halo Default=YES State=UP
Include /srv/apufleet/deploy/slurm/slurm.conf
"""
HOLDS = "/usr/local/bin/apufleet-agent hold"
IDLE = "sinfo --noheader --format=%t | grep -x idle"


@pytest.fixture(scope="module", autouse=True)
def cluster(machine, installed):
    machine.write("/etc/slurm/slurm.conf", CLUSTER)
    machine.write("/etc/slurm/cgroup.conf", "CgroupPlugin=disabled\n")
    machine.run(f"cd /srv/apufleet\n{block_with('docs/guides/draining.md', 'prolog.sh')}")
    # With only 127.0.0.1, Slurm's getaddrinfo finds no address.
    machine.run(
        "ip address replace 127.0.0.2/8 dev lo; mkdir -p /var/spool/slurm{d,ctld}\n"
        "systemctl start munge\n"
        "systemd-run --unit=controller slurmctld -D; systemd-run --unit=node slurmd -D"
    )
    machine.wait_until(IDLE)
    yield
    machine.run("systemctl stop node controller munge")


@pytest.mark.parametrize(
    "command",
    [f"sbatch --wait --output=out --wrap '{HOLDS}'; cat out", f"salloc {HOLDS}"],
    ids=["sbatch", "salloc"],
)
def test_the_node_is_held_during_a_job_and_released_after(machine, command):
    assert "slurm-" in machine.run(f"cd ~bob; {command}", "bob")
    machine.wait_until(IDLE)
    assert "slurm-" not in machine.run(HOLDS)


def test_a_critical_node_is_drained_and_the_job_runs_once_it_is_back(machine, installed):
    with installed.dead_gpu():
        job = machine.run("cd ~bob; sbatch --parsable --wrap 'touch ran'", "bob")
        machine.wait_until("sinfo --noheader --format=%t | grep -x drain")
        machine.wait_until(f"squeue --noheader --job={job} --format=%T | grep -x PENDING")
        assert "held" not in machine.run(f"squeue --job={job} --format=%r").lower()
        machine.run("test ! -e ~bob/ran")
        assert "slurm-" not in machine.run(HOLDS)
    # Slurm would wait two minutes with a requeued job.
    machine.run(
        f"scontrol update NodeName=halo State=RESUME; scontrol update Job={job} StartTime=now"
    )
    machine.wait_until("test -e ~bob/ran", timeout=240)
    machine.wait_until(IDLE)


def test_a_job_that_leaves_the_gpu_dead_drains_the_node_with_the_reason(machine, installed):
    job = machine.run("cd ~bob; sbatch --parsable --wrap 'touch began; sleep 300'", "bob")
    machine.wait_until("test -e ~bob/began")
    with installed.dead_gpu():
        machine.run(f"scancel {job}")
        machine.wait_until("sinfo --noheader --format='%t %E' | grep '^drain APUFLEET CRITICAL'")
    machine.run("scontrol update NodeName=halo State=RESUME")
