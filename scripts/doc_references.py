"""The references in docs/reference/, from the commands and the catalogue themselves."""

import dataclasses
import inspect
from collections.abc import Iterator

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
_TABLES = {
    "runtimes": ("[runtimes.NAME]", "runtimes.md", msgspec.structs.fields(RuntimeConfig)),
    "checks": ("[checks.NAME]", "site-checks.md", msgspec.structs.fields(CheckTable)),
    "probes": ("[probes.NAME]", "service-probes.md", msgspec.structs.fields(ProbeTable)),
    "idle": ("[idle]", "idleness.md", dataclasses.fields(Thresholds)),
}


def commands() -> list[str]:
    shared = [each for each in _options(cli.commands["hosts"]) if _flag(each) in _CONNECTION]
    lines = table("Reaching the collector", "Option, Meaning", map(_option_row, shared))
    for program in PROGRAMS:
        for path, command in _leaves(program, str(program.name)):
            context = click.Context(command)
            arguments = [piece for p in command.params for piece in p.get_usage_pieces(context)]
            about = inspect.cleandoc(command.help or "").split("\b")[0].strip()
            lines += ["", f"## `{' '.join([path, *arguments])}`", "", about]
            own = [
                o for o in _options(command) if program is not cli or _flag(o) not in _CONNECTION
            ]
            if own:
                lines += table("", "Option, Meaning", map(_option_row, own))
    return lines


def config() -> list[str]:
    lines = []
    for program in PROGRAMS:
        users: dict[str, list[str]] = {}
        kinds: dict[str, set[str]] = {}
        for path, command in _leaves(program, ""):
            for option in _options(command):
                key = _flag(option).lstrip("-").replace("-", "_")
                users.setdefault(key, []).append(path.strip())
                kinds.setdefault(key, set()).add(_kind(option))
        everyone = len(list(_leaves(program, "")))
        rows = [
            (
                code([key]),
                " or ".join(sorted(kinds[key])),
                "nearly all" if len(used) > max(everyone * 0.6, 8) else code(used),
            )
            for key, used in sorted(users.items())
        ]
        lines += table(f"`{program.name}`", "Key, Value, Commands", rows)
    assert isinstance(agent, Program)
    rows = [
        (f"[`{title}`](../{page})", code(field.name for field in fields))
        for title, page, fields in map(_TABLES.__getitem__, agent.tables)
    ]
    return lines + table("The agent's tables", "Table, Keys", rows)


def checks() -> list[str]:
    suites = [(code([each.name]), each.summary, code(each.checks)) for each in catalogue.SUITES]
    lines = table("Suites", "Suite, For, Checks", suites)
    for check in catalogue.CHECKS:
        lines += ["", f"## `{check.name}`", "", check.summary]
        if check.parameters:
            columns = "Parameter, Meaning, Takes, On a GPU, On the CPU"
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
    return [each for each in options if not each.hidden and _flag(each) != "--config"]


def _flag(option: click.Option) -> str:
    return max(option.opts, key=len)


def _option_row(option: click.Option) -> tuple[str, str]:
    record = option.get_help_record(click.Context(click.Command("")))
    assert record
    return code([record[0]]), " ".join(record[1].split())


def _kind(option: click.Option) -> str:
    if option.is_flag:
        return "true, false"
    kind = code([option.make_metavar(click.Context(click.Command("")))])
    return f"{kind}, or several" if option.multiple else kind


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
