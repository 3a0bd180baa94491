"""Rewrite the reference tables in docs/, or with --check fail if they are out of date."""

import argparse
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from apufleet.policy.published_speeds import RANGES
from apufleet.printing.published import span
from apufleet.quantities import format_quantity
from apufleet.verdicts import verdict_name
from apufleet_agent.doctor import llama_rules, log_rules, runtime_rules
from apufleet_agent.doctor.evaluation import HOST_RULES, ROCM_RULES
from apufleet_agent.doctor.hints import FIRST_TENSOR, HINTS
from apufleet_agent.doctor.rules import Rule
from apufleet_agent.metrics.families import SECTIONS, kind_of
from apufleet_agent.telemetry.sampler import SOURCES
from apufleet_checks.switches import SWITCHES
from apufleet_checks.upstream.known_faults import KNOWN_FAULTS
from apufleet_collector.web import metric_families
from scripts import doc_references
from scripts.doc_tables import code, table

DOCS = Path(__file__).resolve().parent.parent / "docs"
MARK = "<!-- The rest of this page is written by scripts/generate_docs.py. -->\n"


def rule_table(title: str, rules: Iterable[Rule[Any]]) -> list[str]:
    rows = [
        (f"[`{rule.id}`]({rule.source})", verdict_name(rule.severity), rule.when, rule.fix)
        for rule in rules
    ]
    return table(title, "Rule, At worst, When, Fix", rows)


def doctor() -> list[str]:
    signs = {hint: code(hint.strings) for hint in HINTS}
    signs[FIRST_TENSOR] = "SIGSEGV on opening the GPU, or in the probe's first kernel"
    hints = [(sign, f"{hint.advice} [Source]({hint.source})") for hint, sign in signs.items()]
    return [
        *rule_table("Kernel log rules", log_rules.RULES),
        *rule_table("Host rules", HOST_RULES),
        *rule_table("ROCm rules", ROCM_RULES),
        *rule_table("Runtime rules", runtime_rules.COMMON_RULES),
        *rule_table("Rules for torch", runtime_rules.RULES),
        *rule_table("Rules for llama.cpp", llama_rules.RULES),
        *table("Hints", "Error, Hint", hints),
    ]


def known_faults() -> list[str]:
    rows = [
        (
            f"[`{each.id}`]({each.source})",
            each.stacks,
            each.effect,
            code(each.cases),
            each.workaround,
        )
        for each in KNOWN_FAULTS
    ]
    return table("The faults", "Fault, Where, This torch, Cases, Workaround", rows)


def benchmarks() -> list[str]:
    rows = [
        (
            each.work,
            code(each.cases),
            span(each),
            format_quantity(each.far_below, each.unit) if each.far_below else "",
            ", ".join(f"[{it.name}]({it.url}) ({it.date})" for it in each.sources),
        )
        for each in RANGES
    ]
    return table("", "Work, Cases, Published, Far below, Sources", rows)


def metrics() -> list[str]:
    lines = []
    for title, families in SECTIONS.items():
        rows = [
            (code([name]), kind_of(name), code(family.labels), family.help)
            for name, family in families.items()
        ]
        lines += table(title, "Metric, Type, Labels, Meaning", rows)
    sources = [(code([name]), text) for name, text in SOURCES.items()]
    lines += table("Sources", "`source`, Reads", sources)
    fleet = [
        (code([name]), code(family.labels), family.help)
        for name, family in metric_families.FAMILIES.items()
    ]
    return lines + table("The collector", "Metric, Labels, Meaning", fleet)


def switches() -> list[str]:
    rows = [
        (
            code([each.name]),
            each.summary,
            code([each.line]),
            ", ".join(each.needs),
            code(each.cases) or "All",
        )
        for each in SWITCHES
    ]
    return table("", "Switch, What it does, Line, In, Cases", rows)


PAGES = {
    "reference/follow-ups.md": switches,
    "reference/doctor.md": doctor,
    "reference/checks/known-faults.md": known_faults,
    "reference/checks/benchmarks.md": benchmarks,
    "reference/metrics.md": metrics,
    "reference/commands.md": doc_references.commands,
    "reference/config.md": doc_references.config,
    "reference/checks/parameters.md": doc_references.checks,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check = parser.parse_args().check
    status = 0
    for name, tables in PAGES.items():
        present = (DOCS / name).read_text(encoding="utf-8")
        fresh = present.partition(MARK)[0] + MARK + "\n".join([*tables(), ""])
        if not check:
            (DOCS / name).write_text(fresh, encoding="utf-8")
        elif fresh != present:
            print(f"out of date: docs/{name}; run `make generate`", file=sys.stderr)
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
