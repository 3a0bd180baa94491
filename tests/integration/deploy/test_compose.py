"""The Compose stack, as Compose reads it and with its commands given to the real programs."""

import json
import os
import re
import stat
import subprocess
from contextlib import closing
from pathlib import Path

import pytest
import yaml

from tests.support.containers import Image, Network, ask_prometheus, instructions, scraped
from tests.support.programs import ROOT, program
from tests.support.waiting import wait_for

PASSWORDS = {"POSTGRES_PASSWORD": "p@ss/w:rd #1", "GRAFANA_PASSWORD": "another"}


def config(variables):
    file = ROOT / "deploy/compose/compose.yaml"
    return subprocess.run(
        [
            program("docker-compose"),
            "-f",
            file,
            "--env-file",
            os.devnull,
            "config",
            "--format=json",
        ],
        env={"PATH": os.environ["PATH"], "HOME": "/nonexistent", **variables},
        capture_output=True,
        text=True,
    )


@pytest.fixture(scope="module")
def services():
    done = config(PASSWORDS | {"COLLECTOR_NAME": "fleet.example.org"})
    assert done.returncode == 0, done.stderr
    # The output is itself a Compose file, so it escapes dollars.
    return json.loads(done.stdout.replace("$$", "$"))["services"]


def mounts(service):
    return {each["target"]: each["source"] for each in service["volumes"]}


@pytest.mark.parametrize("name", PASSWORDS)
@pytest.mark.parametrize("empty", [False, True])
def test_a_missing_password_is_named(name, empty):
    others = {key: value for key, value in PASSWORDS.items() if key != name}
    done = config(others | ({name: ""} if empty else {}))
    assert done.returncode != 0
    assert name in done.stderr
    assert "no default password" in done.stderr


def test_the_collector_is_given_what_postgresql_is_set_up_with(services):
    server = services["postgres"]["environment"]
    for name in ("collector", "provision"):
        assert services[name]["environment"] == {
            "APUFLEET_DB": "postgresql://{POSTGRES_USER}@postgres:5432/{POSTGRES_DB}".format(
                **server
            ),
            "PGPASSWORD": server["POSTGRES_PASSWORD"],
        } | ({"APUFLEET_NOTIFY": ""} if name == "collector" else {})
        assert services[name]["networks"].keys() & services["postgres"]["networks"].keys()
    assert server["POSTGRES_PASSWORD"] == PASSWORDS["POSTGRES_PASSWORD"]


def test_only_what_has_tls_and_tokens_is_open_to_the_network(services):
    ports = [(name, port) for name, each in services.items() for port in each.get("ports", ())]
    assert {name for name, port in ports if port.get("host_ip") != "127.0.0.1"} == {"collector"}


def test_each_volume_of_our_image_belongs_to_the_user_who_writes_it(services):
    steps = instructions("collector")
    made = re.findall(r"install -d -m 0700 -o (\d+) -g (\d+) (\S+)", " ".join(dict(steps).values()))
    owners = {path: f"{user}:{group}" for user, group, path in made}
    for service in (services["collector"], services["provision"]):
        assert Path(service["build"]["context"], service["build"]["dockerfile"]).is_file()
        (target,) = mounts(service)
        assert owners[target] == service.get("user", dict(steps)["USER"])
    assert services["prometheus"]["user"] == services["provision"]["user"]


def test_grafana_finds_its_data_source_and_dashboards(services):
    grafana = services["grafana"]

    def provisioned(kind):
        (file,) = Path(mounts(grafana)[f"/etc/grafana/provisioning/{kind}"]).iterdir()
        return yaml.safe_load(file.read_text())

    (source,) = provisioned("datasources")["datasources"]
    assert grafana["environment"][source["url"].strip("${}")] == "http://prometheus:9090"
    (provider,) = provisioned("dashboards")["providers"]
    assert len(list(Path(mounts(grafana)[provider["options"]["path"]]).glob("*.json"))) == 3


@pytest.mark.slow
def test_a_first_run_ends_with_an_agent_joined_and_scraped(services, postgres, fleet, tmp_path):
    program("prometheus")
    images = {
        "collector": Image.ours("collector"),
        "provision": Image.ours("collector"),
        "prometheus": Image(services["prometheus"]["entrypoint"]),
        "alertmanager": Image([program("prometheus-alertmanager")]),
    }
    database = {"APUFLEET_DB": postgres.new_database()}

    def create(name):
        service, sources = services[name], {}
        for each in service["volumes"]:
            # A bind's source is absolute.
            sources[each["target"]] = tmp_path / each["source"]
            if each["type"] == "volume":
                sources[each["target"]].mkdir(exist_ok=True)
        env = {key: database.get(key, it) for key, it in service.get("environment", {}).items()}
        return network.container(name, images[name], env, sources)

    with closing(Network(tmp_path)) as network:
        collector, provision, prometheus, alertmanager = map(create, images)
        health = services["collector"]["healthcheck"]["test"][1:]
        assert collector.execute(health).returncode == 1
        alertmanager.start(services["alertmanager"]["command"])
        collector.start(services["collector"]["command"])
        collector.wait_for_log("serving metrics")
        collector.output(health)

        provision.run(services["provision"]["command"])
        token = prometheus.mounts["/etc/prometheus/apufleet"] / "token"
        assert stat.S_IMODE(token.stat().st_mode) == 0o600
        prometheus.copy_in(
            "/etc/prometheus/prometheus.yml",
            lambda text: re.sub(r"(scrape|refresh)_interval: \w+", r"\1_interval: 1s", text),
        )
        prometheus.start(services["prometheus"]["command"])

        # With the admin token that the collector left in its volume.
        join = collector.output(["apufleet", "tokens", "create", "--collector=localhost:21152"])
        link = ["--collector", network.address("collector", 21152), "--token", join.strip()]
        fleet.agent("halo-1", None, *link).wait_for_log("connected to")

        prometheus.wait_for_log("Server is ready")
        address = network.address("prometheus", 9090)
        for query in (
            'apufleet_host_state{job="apufleet-agent", host="halo-1"}',
            'apufleet_database_up{job="apufleet-collector"} == 1',
        ):
            wait_for(lambda query=query: scraped(address, query), query)
        assert ask_prometheus(address, "rules")["groups"]
        alertmanager.wait_for_log("Listening")
        (receiver,) = wait_for(
            lambda: ask_prometheus(address, "alertmanagers")["activeAlertmanagers"]
        )
        assert network.address("alertmanager", 9093) in receiver["url"]
