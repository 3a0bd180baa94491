"""The references in docs/reference/, from the commands and the catalogue themselves."""

import dataclasses
import inspect
from collections.abc import Container, Iterator

import click
import msgspec

from apufleet.options import Program
from apufleet.quantities import format_duration, format_size
from apufleet_agent.config.runtimes import RuntimeConfig
from apufleet_agent.config.site_checks import _CheckTable as CheckTable
from apufleet_agent.idleness.thresholds import Thresholds
from apufleet_agent.main import main as agent
from apufleet_agent.service_probes.config import _Table as ProbeTable
from apufleet_checks import catalogue, variables
from apufleet_cli.main import main as cli
from apufleet_collector.main import main as collector
from scripts.doc_tables import code, table

PROGRAMS = (cli, agent, collector)
# Each command of the CLI has these, so they are listed once.
_CONNECTION = ("--collector", "--token", "--token-file", "--ca", "--insecure")
# Other options that several commands share, as one of those commands has them.
_SHARED = {
    "Job options": (
        cli.commands["submit"],
        "--runtime --with-trial --device --param --case --env --variant --seed --timeout --strict",
    ),
    "Output options": (cli.commands["show"], "--verbose --format --json"),
    "Database options": (collector.commands["backup"], "--state-dir --db"),
}
_JSON = ("`--json`", "Print JSON, for programs.")
_TABLES = {
    "runtimes": ("[runtimes.NAME]", "runtimes.md", msgspec.structs.fields(RuntimeConfig)),
    "checks": ("[checks.NAME]", "../guides/site-checks.md", msgspec.structs.fields(CheckTable)),
    "probes": ("[probes.NAME]", "server-polls.md", msgspec.structs.fields(ProbeTable)),
    "idle": ("[idle]", "idleness.md", dataclasses.fields(Thresholds)),
}


def commands() -> list[str]:
    connection = _rows(cli.commands["hosts"], _CONNECTION)
    lines = table("Reaching the collector", "Option, Meaning", connection)
    groups = {title: _rows(command, flags.split()) for title, (command, flags) in _SHARED.items()}
    for title, rows in groups.items():
        lines += table(title, "Option, Meaning", rows)
    for program in PROGRAMS:
        for path, command in _leaves(program, str(program.name)):
            context = click.Context(command)
            arguments = [piece for p in command.params for piece in p.get_usage_pieces(context)]
            paragraphs = inspect.cleandoc(command.help or "").split("\n\n")
            about = "\n\n".join(each for each in paragraphs if not each.startswith("\b"))
            rows = [_option_row(each) for each in _options(command)]
            shared = {title: group for title, group in groups.items() if set(group) <= set(rows)}
            takes = [f"the [{t.lower()}](#{t.lower().replace(' ', '-')})" for t in shared]
            takes += [_JSON[0]] * (_JSON in rows)
            if takes:
                about += f"\nTakes {' and '.join(takes)}."
            lines += ["", f"## `{' '.join([path, *arguments])}`", "", about]
            told = {_JSON, *connection * (program is cli)}.union(*shared.values())
            if own := [row for row in rows if row not in told]:
                lines += table("", "Option, Meaning", own)
    return lines


def config() -> list[str]:
    programs = []
    for program in PROGRAMS:
        options = [each for _, command in _leaves(program, "") for each in _options(command)]
        several = {_key(each) for each in options if each.multiple}
        single = {_key(each) for each in options} - several
        programs.append((code([str(program.name)]), code(sorted(single)), code(sorted(several))))
    lines = table(
        "Keys", "Program, Takes one value, Takes a list where the option repeats", programs
    )
    assert isinstance(agent, Program)
    rows = [
        (f"[`{title}`]({page})", code(field.name for field in fields))
        for title, page, fields in map(_TABLES.__getitem__, agent.tables)
    ]
    return lines + table("The agent's tables", "Table, Keys", rows)


def checks() -> list[str]:
    suites = [(code([each.name]), each.summary, code(each.checks)) for each in catalogue.SUITES]
    lines = table("Suites", "Suite, For, Checks", suites)
    columns = "Parameter, Meaning, Takes, On a GPU, On the CPU"
    for check in catalogue.CHECKS:
        lines += ["", f"## `{check.name}`", "", check.summary]
        if check.parameters:
            lines += table("", columns, map(_parameter_row, check.parameters))
    allowed = [(code([each.name]), code([each.example])) for each in variables.SETTABLE]
    return lines + table("Variables that a job may set", "Variable, Example", allowed)


def _leaves(command: click.Command, path: str) -> Iterator[tuple[str, click.Command]]:
    if isinstance(command, click.Group):
        for name, child in command.commands.items():
            if not child.hidden:
                yield from _leaves(child, f"{path} {name}")
    else:
        yield path, command


def _options(command: click.Command) -> list[click.Option]:
    options = (each for each in command.params if isinstance(each, click.Option))
    return [each for each in options if not each.hidden and _flag(each) not in ("--config", "-o")]


def _rows(command: click.Command, flags: Container[str]) -> list[tuple[str, str]]:
    return [_option_row(each) for each in _options(command) if _flag(each) in flags]


def _flag(option: click.Option) -> str:
    return max(option.opts, key=len)


def _option_row(option: click.Option) -> tuple[str, str]:
    record = option.get_help_record(click.Context(click.Command("")))
    assert record
    return code([record[0]]), " ".join(record[1].split())


def _key(option: click.Option) -> str:
    return _flag(option).lstrip("-").replace("-", "_")


def _parameter_row(parameter: catalogue.Parameter) -> tuple[str, ...]:
    show = {"size": format_size, "duration": format_duration}.get(parameter.type, "{:,.0f}".format)
    takes = code(parameter.choices)
    if parameter.minimum is not None and parameter.maximum is not None:
        takes = f"{show(parameter.minimum)} to {show(parameter.maximum)}"
    defaults = (
        code([text] * bool(text)) for text in (parameter.gpu_default, parameter.cpu_default)
    )
    return (
        code([parameter.name]),
        parameter.summary,
        takes + "; several" * parameter.many,
        *defaults,
    )
