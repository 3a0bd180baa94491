"""A real Prometheus and Alertmanager on loopback, with the configuration in deploy/."""

import json
import re
import shutil
import subprocess
import time
import urllib.error
import urllib.parse
import urllib.request

import yaml

from apufleet_agent.metrics.families import SECTIONS
from apufleet_collector.web.metric_families import FAMILIES
from tests.support.programs import ROOT, free_port, program
from tests.support.waiting import wait_for

DEPLOY = ROOT / "deploy"
_SERVED = {
    "up": (None, ()),
    **{name: ("apufleet-collector", family.labels) for name, family in FAMILIES.items()},
    **{
        name: ("apufleet-agent", family.labels)
        for section in SECTIONS.values()
        for name, family in section.items()
    },
}


def selectors(expression):
    """Each metric, its matchers and the job that serves it. All names and labels must be real."""
    found = re.findall(r"\b(apu\w+_\w+|apu_\w+|up)\b(?:{([^}]*)})?", expression)
    assert found, expression
    for metric, text in found:
        job, labels = _SERVED[metric]
        matchers = dict(re.findall(r'(\w+)[=!~]+"([^"]*)"', text))
        assert matchers.keys() <= {"job", "instance", "host", *labels}, metric
        yield metric, matchers, job


class Server:
    def __init__(self, directory, name, *arguments):
        self.address = f"127.0.0.1:{free_port()}"
        self._log = directory / f"{name}.log"
        with self._log.open("wb") as log:
            command = [program(name), f"--web.listen-address={self.address}", *arguments]
            self._process = subprocess.Popen(command, stdout=log, stderr=log)

    def get(self, path, **parameters):
        url = f"http://{self.address}{path}?{urllib.parse.urlencode(parameters)}"
        try:
            with urllib.request.urlopen(url, timeout=30) as response:
                return response.read()
        except urllib.error.HTTPError as error:
            raise OSError(f"{error.read().decode()} for {parameters}") from None

    def wait_until_ready(self):
        def ready():
            assert self._process.poll() is None, self._log.read_text()
            try:
                return self.get("/-/ready")
            except OSError:
                return False

        wait_for(ready, self._log.stem)

    def close(self):
        self._process.kill()
        self._process.wait()


class Alertmanager(Server):
    def __init__(self, directory):
        super().__init__(
            directory,
            "prometheus-alertmanager",
            "--cluster.listen-address=",
            f"--config.file={DEPLOY}/alertmanager/alertmanager.yml",
            f"--storage.path={directory}/alertmanager",
        )

    def send(self, label_sets):
        body = json.dumps([{"labels": labels} for labels in label_sets]).encode()
        url, headers = f"http://{self.address}/api/v2/alerts", {"Content-Type": "application/json"}
        urllib.request.urlopen(urllib.request.Request(url, body, headers), timeout=30).close()

    def alerts(self, **labels):
        found = json.loads(self.get("/api/v2/alerts"))
        return [each for each in found if labels.items() <= each["labels"].items()]


class Prometheus(Server):
    """Only paths, ports and intervals are changed. It scrapes the collector as if it were two."""

    def __init__(self, directory, collector, alertmanager):
        shutil.copy(DEPLOY / "prometheus/rules.yml", directory)
        shutil.copy(collector.state_dir / "ca.crt", directory)
        (directory / "token").write_text(collector.token("viewer") + "\n")
        text = (DEPLOY / "prometheus/prometheus.yml").read_text()
        port = collector.http.rpartition(":")[2]
        for shipped, here in {
            "/etc/prometheus/apufleet": str(directory),
            "localhost:21153": collector.http,
            "localhost:9093": alertmanager.address,
        }.items():
            assert shipped in text
            text = text.replace(shipped, here)
        config = yaml.safe_load(re.sub(r"interval: \d+s", "interval: 1s", text))
        config["scrape_configs"][0]["static_configs"][0]["targets"].append(f"localhost:{port}")
        (directory / "prometheus.yml").write_text(yaml.safe_dump(config))
        super().__init__(
            directory,
            "prometheus",
            f"--config.file={directory}/prometheus.yml",
            f"--storage.tsdb.path={directory}/tsdb",
        )
        self._started = time.time()

    def api(self, path, **parameters):
        return json.loads(self.get(f"/api/v1/{path}", **parameters))["data"]

    def now(self, query):
        """Each series as its labels, with its number under "Value"."""
        found = self.api("query", query=query)["result"]
        return [each["metric"] | {"Value": float(each["value"][1])} for each in found]

    def so_far(self, query):
        span = {"start": self._started, "end": time.time(), "step": 1}
        return self.api("query_range", query=query, **span)["result"]
