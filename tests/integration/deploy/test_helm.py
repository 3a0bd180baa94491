"""The chart, as Helm renders it and with its commands given to the real programs."""

import base64
import json
import re
import shlex
import shutil
import socket
import ssl
import subprocess
import urllib.request
from contextlib import closing

import pytest
import yaml

from apufleet import Client, __version__
from apufleet_agent.simulation import SimulatedHost
from tests.support.containers import Image, Network, ask_prometheus, scraped
from tests.support.manual import block_with
from tests.support.programs import ROOT, program
from tests.support.waiting import wait_for

CHART = ROOT / "deploy/helm/apufleet"
LEAST = ["collector.image=collector", "agent.image=agent", "collector.database.secret=database"]
EVERYTHING = {
    "collector": {"tlsNames": ["fleet.example.org"], "extraArgs": ["--prune-after=90d"]},
    "agent": {
        "labels": {"rack": "r 1", "asset": 12345678},
        "config": '[idle]\ngpu_power = "25 W"\n',
        "env": [{"name": "APUFLEET_DEVICE", "value": "cpu"}],
    },
    "serviceMonitor": {"enabled": True, "interval": "1s", "labels": {"release": "monitoring"}},
    "prometheusRule": {"enabled": True},
    "dashboards": {"enabled": True},
}
NODE = "halo-1.example.org"
# `helm template` leaves the notes out, and `helm install` wants a cluster.
NOTES = """\
kind: Notes
metadata: {name: notes}
text: {{ include (print .Template.BasePath "/NOTES.txt") . | toJson }}
"""


def helm(*arguments, settings=LEAST, values=None):
    command = [program("helm"), *arguments, "--values=-", *(f"--set={s}" for s in settings)]
    return subprocess.run(command, input=json.dumps(values or {}), capture_output=True, text=True)


def render(chart=CHART, release="fleet", **options):
    done = helm("template", release, chart, "--namespace=gpu", **options)
    assert done.returncode == 0, done.stderr
    found = list(filter(None, yaml.load_all(done.stdout, yaml.CSafeLoader)))
    objects = {(each["kind"], each["metadata"]["name"]): each for each in found}
    assert len(objects) == len(found)
    return objects


def of_kind(objects, kind):
    return [each for (its, _), each in objects.items() if its == kind]


def pod_of(objects, kind):
    (workload,) = of_kind(objects, kind)
    return workload["spec"]["template"]


def selects(labels, target):
    return labels.items() <= target["metadata"]["labels"].items()


@pytest.fixture(scope="module")
def objects(tmp_path_factory):
    """From the packaged chart, so that it is known to carry the files that it links to."""
    directory = tmp_path_factory.mktemp("chart")
    subprocess.run([program("helm"), "package", CHART, "-d", directory], check=True)
    shutil.unpack_archive(next(directory.glob("*.tgz")), directory, filter="data")
    (directory / "apufleet/templates/notes.yaml").write_text(NOTES)
    return render(directory / "apufleet", values=EVERYTHING)


@pytest.mark.parametrize("values", [{}, EVERYTHING], ids=["least", "everything"])
def test_it_lints(values):
    done = helm("lint", "--strict", CHART, values=values)
    assert done.returncode == 0, done.stdout + done.stderr


def test_it_has_the_version_of_the_package():
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == __version__


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("collector.database.secret=", "no default database or password"),
        ("collector.image=", "Containerfile.collector"),
        ("agent.image=", "Containerfile.agent"),
        ("collector.enabled=false", "set agent.collectors"),
        (r"agent.resources.limits.amd\.com/gpu=1", "keep the GPU from every other pod"),
        ("collector.replica=3", "replica"),
        ("agent.stateDir=state", "stateDir"),
    ],
)
def test_a_bad_value_is_named(setting, words):
    done = helm("template", CHART, settings=[*LEAST, setting])
    assert done.returncode != 0
    assert words in done.stderr


def test_the_least_install_needs_no_operator_and_the_longest_name_fits():
    objects = render(release="r" * 53)
    kinds = {"ConfigMap", "DaemonSet", "Deployment", "PodDisruptionBudget", "Service"}
    assert {kind for kind, _ in objects} == kinds
    assert max(len(name) for _, name in objects) <= 63
    assert pod_of(objects, "DaemonSet")["spec"]["nodeSelector"] == {"apufleet/agent": "true"}


@pytest.mark.parametrize("release", ["2026", "1-apufleet", "9." + "r" * 51])
def test_a_release_that_starts_with_a_digit_has_valid_services(release):
    services = of_kind(render(release=release), "Service")
    assert len(services) == 2
    for service in services:
        assert re.fullmatch(r"[a-z][a-z0-9-]{,61}[a-z0-9]", service["metadata"]["name"])


def test_the_guides_install_needs_no_operator():
    command = block_with("docs/guides/containers.md", "helm install")
    objects = render(settings=re.findall(r"--set (\S+)", command))
    assert not [each for each in objects.values() if "coreos" in each["apiVersion"]]


def test_the_urls_of_notifications_come_from_a_secret():
    objects = render(settings=[*LEAST, "collector.notify.secret=receivers"])
    [container] = pod_of(objects, "Deployment")["spec"]["containers"]
    source = {"secretKeyRef": {"name": "receivers", "key": "urls"}}
    assert {"name": "APUFLEET_NOTIFY", "valueFrom": source} in container["env"]
    assert "--public-url=https://fleet-apufleet-collector.gpu.svc:21153" in container["args"]


def test_agents_alone_can_serve_collectors_elsewhere():
    agent = {"image": "agent", "collectors": ["a:1", "b:2"], "nodeSelector": {"gpu": "halo"}}
    objects = render(settings=["collector.enabled=false"], values={"agent": agent})
    assert not of_kind(objects, "Deployment")
    pod = pod_of(objects, "DaemonSet")["spec"]
    assert pod["containers"][0]["args"][-2:] == ["--collector=a:1", "--collector=b:2"]
    assert pod["nodeSelector"] == {"gpu": "halo"}


def test_the_agent_sees_the_host_and_claims_no_gpu(objects):
    pod = pod_of(objects, "DaemonSet")["spec"]
    (container,) = pod["containers"]
    assert pod["hostPID"] is True
    assert container["securityContext"]["privileged"] is True
    assert container["resources"] == {"requests": {"cpu": "20m", "memory": "128Mi"}}


def test_the_rules_and_dashboards_are_the_shipped_ones(objects):
    (rule,) = of_kind(objects, "PrometheusRule")
    assert rule["spec"] == yaml.safe_load((ROOT / "deploy/prometheus/rules.yml").read_text())
    labelled = [m for m in of_kind(objects, "ConfigMap") if selects({"grafana_dashboard": "1"}, m)]
    files = (ROOT / "deploy/grafana/dashboards").glob("*.json")
    assert [m["data"] for m in labelled] == [
        {f"apufleet-{file.name}": file.read_text()} for file in sorted(files)
    ]


class Cluster:
    """One node, on which each pod is a process."""

    def __init__(self, objects, network, database):
        self.objects, self.network = objects, network
        self.secrets = {"database": {"url": database}}
        self.node = network.directory / "node"
        self.pods = {}

    def start(self, name, kind):
        pod = pod_of(self.objects, kind)
        (spec,) = pod["spec"]["containers"]
        volumes = {each["name"]: self._volume(name, each) for each in pod["spec"]["volumes"]}
        mounts = {each["mountPath"]: volumes[each["name"]] for each in spec["volumeMounts"]}
        if kind == "DaemonSet":
            mounts["/host"] = self._gathered(mounts, "/host")
        env = {each["name"]: self._value(each) for each in spec["env"]}
        container = self.network.container(name, Image.ours(spec["image"]), env, mounts)
        container.start(spec["args"])
        self.pods[name] = pod
        return container

    def _volume(self, pod, volume):
        if "hostPath" in volume:
            return self.node / volume["hostPath"]["path"].lstrip("/")
        (directory := self.network.directory / pod / volume["name"]).mkdir(parents=True)
        if "configMap" in volume:
            for key, text in self.objects["ConfigMap", volume["configMap"]["name"]]["data"].items():
                (directory / key).write_text(text)
        return directory

    def _gathered(self, mounts, parent):
        """A directory with only what is mounted in it."""
        (directory := self.network.directory / "gathered").mkdir()
        for target, source in mounts.items():
            if target.startswith(f"{parent}/"):
                (directory / target.removeprefix(f"{parent}/")).symlink_to(source)
        return directory

    def _value(self, variable):
        match variable:
            case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
                return self.secrets[name][key]
            case {"valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}:
                return NODE
        return variable["value"]

    def apply(self, manifest):
        secret = json.loads(manifest)
        files = {key: base64.b64decode(it).decode() for key, it in secret["data"].items()}
        self.secrets[secret["metadata"]["name"]] = files

    def address(self, pod, port):
        ports = self.pods[pod]["spec"]["containers"][0]["ports"]
        (number,) = [each["containerPort"] for each in ports if each["name"] == port]
        return self.network.address(pod, number)

    def probe(self, pod):
        """As the kubelet does: with no token, and trusting any certificate."""
        spec = self.pods[pod]["spec"]["containers"][0]
        for probe in (spec[key] for key in spec if key.endswith("Probe")):
            if get := probe.get("httpGet"):
                url = f"{get.get('scheme', 'http')}://{self.address(pod, get['port'])}{get['path']}"
                urllib.request.urlopen(url, context=ssl._create_unverified_context()).close()
            else:
                host, port = self.address(pod, probe["tcpSocket"]["port"]).split(":")
                socket.create_connection((host, port)).close()

    def scrape_config(self, monitor):
        """What the Prometheus Operator makes of a ServiceMonitor, with the pods as its targets."""
        selector, (endpoint,) = monitor["spec"]["selector"], monitor["spec"]["endpoints"]
        services = of_kind(self.objects, "Service")
        (service,) = [each["spec"] for each in services if selects(selector["matchLabels"], each)]
        (port,) = [p["targetPort"] for p in service["ports"] if p["name"] == endpoint["port"]]
        config = {
            "job_name": monitor["metadata"]["name"],
            "scheme": endpoint.get("scheme", "http"),
            "scrape_interval": endpoint["interval"],
            "static_configs": [
                {
                    "targets": [self.address(name, port)],
                    "labels": {"pod": name, "__meta_kubernetes_pod_node_name": NODE},
                }
                for name, pod in self.pods.items()
                if selects(service["selector"], pod)
            ],
            "relabel_configs": [
                {re.sub("([A-Z])", r"_\1", key).lower(): value for key, value in step.items()}
                for step in endpoint["relabelings"]
            ],
        }
        if tls := endpoint.get("tlsConfig"):
            ca, token = tls["ca"]["secret"], endpoint["authorization"]["credentials"]
            (file := self.network.directory / "ca").write_text(self.secrets[ca["name"]][ca["key"]])
            config["tls_config"] = {"ca_file": str(file), "server_name": tls["serverName"]}
            config["authorization"] = {"credentials": self.secrets[token["name"]][token["key"]]}
        return config


@pytest.mark.slow
def test_the_notes_end_with_an_agent_joined_and_all_scraped(objects, postgres, tmp_path):
    image = Image([program("prometheus")])
    notes = objects["Notes", "notes"]["text"]
    (_, name), *_ = (key for key in objects if key[0] == "Deployment")
    *secrets, admin = re.findall(rf"kubectl -n gpu exec deploy/{name} -- ([^|)]+)", notes)
    with closing(Network(tmp_path)) as network:
        cluster = Cluster(objects, network, postgres.new_database())
        SimulatedHost(cluster.node)
        replicas = [cluster.start(pod, "Deployment") for pod in ("one", "two")]
        for replica in replicas:
            replica.wait_for_log("serving metrics")
        # kubectl may choose the one that has no admin token.
        (second,) = [r for r in replicas if not any(tmp_path.glob(f"{r.name}/*/admin.token"))]
        assert ("Service", name) in objects
        network.aliases[f"{name}.gpu.svc"] = second.name
        for command in secrets:
            cluster.apply(second.output(shlex.split(command)))
        agent = cluster.start("agent", "DaemonSet")

        rules, config = tmp_path / "rules.yml", tmp_path / "prometheus.yml"
        rules.write_text(yaml.dump(of_kind(objects, "PrometheusRule")[0]["spec"]))
        jobs = [cluster.scrape_config(each) for each in of_kind(objects, "ServiceMonitor")]
        config.write_text(yaml.dump({"rule_files": [rules.name], "scrape_configs": jobs}))
        prometheus = network.container("prometheus", image, {}, {})
        prometheus.start([f"--config.file={config}", "--web.listen-address=0.0.0.0:9090"])

        token = second.output(shlex.split(admin)).strip()
        agent.wait_for_log("connected to")
        with Client(network.address("one", 21152), token=token) as client:
            (host,) = client.hosts()
        assert (host.name, dict(host.labels)) == (NODE, {"rack": "r 1", "asset": "12345678"})
        assert len(host.gpus) == 1
        assert (cluster.node / "var/lib/apufleet-agent/credentials" / NODE).exists()
        for pod in cluster.pods:
            cluster.probe(pod)

        prometheus.wait_for_log("Server is ready")
        address = network.address("prometheus", 9090)
        query = 'apufleet_database_up{job="apufleet-collector"} == 1'
        wait_for(lambda: len(scraped(address, query)) == 2, "both collectors to be scraped")
        query = f'apufleet_source_up{{job="apufleet-agent", host="{NODE}", pod=""}}'
        sources = {each["source"] for each in wait_for(lambda: scraped(address, query), query)}
        assert sources > {"amdgpu", "meminfo"}
        assert not scraped(address, f"{query} == 0")
        assert ask_prometheus(address, "rules")["groups"]
