"""Metrics in the form that is handiest to assert on."""

from prometheus_client.parser import text_string_to_metric_families

from apufleet_agent.metrics.families import render
from apufleet_agent.metrics.host import host_series
from apufleet_agent.telemetry.sampler import Sampler


class Scrape:
    def __init__(self, text):
        self.text = text
        families = text_string_to_metric_families(text)
        self.samples = [sample for family in families for sample in family.samples]

    def all(self, name, **labels):
        return [s for s in self.samples if s.name == name and labels.items() <= s.labels.items()]

    def value(self, name, **labels):
        """Of the one series that matches, or None if there is none."""
        found = self.all(name, **labels)
        assert len(found) <= 1, found
        return found[0].value if found else None

    def by(self, name, label, **labels):
        return {sample.labels[label]: sample.value for sample in self.all(name, **labels)}

    @property
    def down(self):
        return {name for name, up in self.by("apufleet_source_up", "source").items() if not up}


def scrape(source):
    """From a root, or from a Sampler that is to be used again."""
    sampler = source if isinstance(source, Sampler) else Sampler(source)
    return Scrape(render(host_series(sampler.sample())).decode())
