"""Container runtimes of the installed agent, under Docker and under Podman."""

import json

import pytest

from tests.support.manual import block_with
from tests.support.programs import missing
from tests.system.installed import VENV

IMAGE = "localhost/base:1"
CACHES = "/var/lib/apufleet-agent/cache"


def runtime(name, engine, *more):
    arguments = ["--network=none", "--volume=/home/alice:/home/alice:ro", *more]
    return (
        f'[runtimes.{name}]\nengine = "{engine}"\nimage = "{IMAGE}"\n'
        f'python = "{VENV}/bin/python"\narguments = {json.dumps(arguments)}\n'
    )


@pytest.fixture(scope="module", autouse=True)
def images(machine, installed, base_image):
    machine.run(f"docker import {base_image} {IMAGE}; podman import {base_image} {IMAGE}")
    yield
    installed.configure()


class TestWithoutASocket:
    def test_podman_is_refused_with_the_way_out(self, installed):
        installed.configure(runtime("box", "podman"))
        reason = installed.outcome("probe --runtime box")["reason"]
        assert "set CONTAINER_HOST to a Podman socket" in reason

    def test_the_cause_survives_this_machines_own_docker_client(self, machine, installed):
        """It is often newer than Debian's."""
        version = machine.run("/srv/docker --version", status=None)
        if not version.startswith("Docker version"):
            missing("this machine has no Docker client that runs on its own")
        installed.configure(runtime("box", "/srv/docker", "--device=/dev/kfd"))
        reason = installed.outcome("probe --runtime box")["reason"]
        assert "/dev/kfd" in reason
        assert "--help" not in reason


@pytest.fixture(scope="class", params=["docker", "podman"])
def engine(request, machine, installed):
    engine = request.param
    if engine == "podman":
        machine.run(f"cd /srv/apufleet\n{block_with('docs/guides/install.md', 'podman.conf')}")
    alice = machine.run("id -u alice")
    installed.configure(
        runtime(engine, engine)
        + runtime(f"{engine}-user", engine, f"--user={alice}")
        + runtime("broken", engine, "--device=/dev/kfd")
    )
    yield engine
    machine.wait_until(f"! {engine} ps --all --quiet | grep .")
    machine.run("rm -f /etc/systemd/system/*.d/podman.conf; systemctl daemon-reload")


class TestEachEngine:
    def test_a_container_of_another_user_passes_and_keeps_its_cache(
        self, machine, installed, engine
    ):
        assert installed.outcome(f"transfer --runtime {engine}-user")["verdict"] == "VERDICT_PASS"
        assert machine.run(f"stat -c %U {CACHES}/{engine}-user/*/miopen") == "alice"
        assert "Permission denied" in machine.run(f"ls {CACHES}/{engine}-user", "alice", status=2)

    def test_a_start_error_names_its_cause(self, installed, engine):
        assert "/dev/kfd" in installed.outcome("probe --runtime broken")["reason"]

    def test_it_gives_way_to_others_but_not_to_itself(self, machine, installed, engine):
        with installed.waiting_job(f"--runtime {engine}") as job:
            worker = installed.worker()
            cgroup = machine.run(f"grep ^0: /proc/{worker}/cgroup")
            assert cgroup.startswith("0::/apufleet.slice/")
            assert "apufleet-agent.service" not in cgroup
            installed.wait_for_weight(2)
            with installed.gpu_client(worker):
                machine.run("systemd-run --unit=intruder --service-type=exec sleep 300")
                intruder = int(machine.run("systemctl show --value --property=MainPID intruder"))
                with installed.gpu_client(intruder, "intruder"):
                    machine.wait_until(f"apufleet show {job} --json | grep YIELDED")
                    installed.wait_for_no_worker()
                machine.run("systemctl stop intruder")
            first, *_ = installed.ask(f"show {job}")["attempts"]
            assert "intruder has opened the GPU" in first["reason"]

    def test_the_container_dies_with_the_agent(self, machine, installed, engine):
        with installed.waiting_job(f"--runtime {engine}"):
            worker = installed.worker()
            machine.run("systemctl kill --signal=KILL --kill-whom=main apufleet-agent")
            machine.wait_until(f"test ! -e /proc/{worker}")
            assert installed.worker() != worker
