"""Rewrite the tables of docs/doctor.md, or with --check fail if they are out of date."""

import argparse
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from apufleet.verdicts import verdict_name
from apufleet_agent.doctor.hints import FIRST_TENSOR, HINTS
from apufleet_agent.doctor.opinions import HOST_RULES, RUNTIME_RULES
from apufleet_agent.doctor.rules import Rule

PAGE = Path(__file__).resolve().parent.parent / "docs/doctor.md"
MARK = "<!-- The rest of this page is written by scripts/generate_doctor_docs.py. -->\n"


def rule_table(title: str, rules: Iterable[Rule[Any]]) -> list[str]:
    rows = [
        f"| [`{rule.id}`]({rule.source}) | {verdict_name(rule.severity)} "
        f"| {rule.when} | {rule.fix} |"
        for rule in rules
    ]
    return ["", f"## {title}", "", "| Rule | At worst | When | Fix |", "|---|---|---|---|", *rows]


def hint_table() -> list[str]:
    signs = {hint: ", ".join(f"`{string}`" for string in hint.strings) for hint in HINTS}
    signs[FIRST_TENSOR] = "SIGSEGV on opening the GPU, or in the probe's first kernel"
    rows = [f"| {sign} | {hint.advice} [Source]({hint.source}) |" for hint, sign in signs.items()]
    return ["", "## Hints", "", "| Error | Hint |", "|---|---|", *rows]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    present = PAGE.read_text(encoding="utf-8")
    lines = rule_table("Host rules", HOST_RULES) + rule_table("Runtime rules", RUNTIME_RULES)
    fresh = present.partition(MARK)[0] + MARK + "\n".join([*lines, *hint_table(), ""])
    if not parser.parse_args().check:
        PAGE.write_text(fresh, encoding="utf-8")
    elif fresh != present:
        print("out of date: docs/doctor.md; run `make generate`", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
