"""Both images, built and run by Podman. Their base is a small Debian, with no network."""

import json

import pytest

from tests.system.installed import SIMULATED

BASE = "localhost/offline:1"
# The build reads no containers.conf.
LIMITS = "--ulimit nofile=1024:1024 --ulimit nproc=4096:4096"
BUILD = f"podman build --quiet --pull=never --network=none {LIMITS} --build-arg BASE={BASE}"
# As the chart has it.
CONFINED = "--detach --pull=never --read-only --tmpfs /tmp"
CONTAINERFILE = """
FROM localhost/debian:1
COPY wheels /srv/wheels
ENV PIP_NO_INDEX=1 PIP_FIND_LINKS=/srv/wheels
# Enough for the agent's build, which asks only whether its base has a torch.
RUN mkdir -p /usr/lib/python3/dist-packages/torch
"""
# The torch is mounted, to spare copying it: as the base's python3, it is the default runtime.
TORCH = "--volume /home/alice/conda:/opt/conda:ro --env PATH=/opt/conda/bin:/usr/local/bin:/usr/bin"


@pytest.fixture(scope="module", autouse=True)
def images(machine, base_image):
    machine.write("/var/tmp/base/Containerfile", CONTAINERFILE)
    machine.run(
        f"podman import {base_image} localhost/debian:1; cp -r /srv/wheels /var/tmp/base\n"
        f"{BUILD} -t {BASE} /var/tmp/base; cd /srv/apufleet\n"
        "for name in collector agent; do\n"
        f"{BUILD} -f deploy/containers/Containerfile.$name -t apufleet-$name .\n"
        "done"
    )
    yield
    machine.run("podman rm --all --force --depend --time 0")


def test_an_agent_joins_a_collector_and_runs_a_job_and_both_stop_cleanly(machine, installed):
    machine.run(
        f"podman run {CONFINED} --name collector --network=none --cap-drop ALL "
        "--security-opt no-new-privileges -v collector:/var/lib/apufleet-collector "
        "apufleet-collector"
    )
    cli = "podman exec collector apufleet"
    machine.wait_until(f"{cli} hosts")
    assert machine.run("podman exec collector id -u") == "21152"
    machine.run(
        f"export APUFLEET_TOKEN=$({cli} tokens create)\n"
        f"podman run {CONFINED} --name agent --network=container:collector --env APUFLEET_TOKEN "
        f"-v agent:/var/lib/apufleet-agent -v {SIMULATED}:/host:ro {TORCH} apufleet-agent "
        "serve --collector localhost --name boxed --root /host --device cpu"
    )
    machine.wait_until("podman logs agent 2>&1 | grep 'connected to'")
    (job,) = json.loads(machine.run(f"{cli} submit transfer --all --now --wait --json 2>/dev/null"))
    assert job["verdict"] == "VERDICT_PASS"
    for name in ("agent", "collector"):
        assert machine.run(f"podman stop {name} >/dev/null; podman wait {name}") == "0"
