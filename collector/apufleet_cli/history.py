"""`apufleet history`."""

import difflib
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import click

from apufleet.errors import quoted
from apufleet.format_options import verbose_for
from apufleet.options import Command, as_mapping
from apufleet.printing import json_form
from apufleet.printing.history import print_chart, print_overview
from apufleet.printing.terminal import print_line, print_text
from apufleet.v1.history_pb2 import Series
from apufleet_cli.connection import json_option, with_client
from apufleet_cli.filters import host_filter, on_hosts, typed_label_filter

if TYPE_CHECKING:
    from apufleet import Client

_LIMIT = 200
_POINTS = 60
# More series than this get a table.
_CHARTS = 3
# How many series are searched for a suggestion.
_SAMPLE = 2000


@click.command(cls=Command)
@click.argument("patterns", metavar="[CASE]...", nargs=-1)
@host_filter
@typed_label_filter
@click.option("--runtime", metavar="NAME", help="Only this runtime.")
@click.option("--device", metavar="D", help="Only cpu, gpu or gpu:N.")
@click.option(
    "--points",
    type=click.IntRange(1, 1000),
    metavar="N",
    default=_POINTS,
    help=f"The latest runs to show of each series: {_POINTS}.",
)
@click.option(
    "--chart/--table", default=None, help=f"Charts or one table: charts for up to {_CHARTS} series."
)
@click.option(
    "--limit",
    type=click.IntRange(0, 10**9),
    metavar="N",
    default=_LIMIT,
    help=f"The most series to show: {_LIMIT}. With 0, all of them.",
)
@verbose_for("In a table, draw the latest 20 runs even if they do not fit their row.")
@json_option
@with_client
def history(
    client: "Client",
    patterns: Sequence[str],
    host: str | None,
    label: Sequence[tuple[str, str]],
    runtime: str | None,
    device: str | None,
    points: int,
    chart: bool | None,
    limit: int,
    verbose: bool,
    as_json: bool,
) -> None:
    """Chart benchmarks over time, with baselines and stack changes.

    \b
    apufleet history --host halo-3
    apufleet history matmul/bf16/4096 --host halo-3
    apufleet history 'matmul/*/4096'
    """
    host, runtime, device = host or "", runtime or "", (device or "").lower()
    labels = as_mapping(label, "--label")
    most = limit + 1 if limit else None
    found = list(
        client.history(
            patterns,
            host=host,
            labels=labels,
            runtime=runtime,
            device=device,
            points=points,
            limit=most,
        )
    )
    shown = sorted(found[: limit or None], key=_order)
    if as_json:
        click.echo(json_form.dumps(shown))
    elif not shown:
        print_text(_why_none(client, patterns, host, labels))
    elif len(shown) <= _CHARTS if chart is None else chart:
        for series in shown:
            print_chart(series)
    else:
        print_overview(shown, verbose=verbose)
        if chart is None:
            print_line("Name one case and a --host for a chart, or add --chart.", err=True)
    if len(found) > len(shown):
        print_line(f"These are the first {limit} series; --limit 0 shows all.", err=True)


def _order(series: Series) -> list[str]:
    """Numbers in order of size: 512 before 4096, and halo-2 before halo-10."""
    names = (series.case_id, series.host, series.device)
    return [re.sub(r"\d+", lambda digits: digits[0].zfill(12), name) for name in names]


def _why_none(
    client: "Client", patterns: Sequence[str], host: str, labels: Mapping[str, str]
) -> str:
    where = on_hosts(host, labels)
    others = list(client.history(host=host, labels=labels, points=1, limit=_SAMPLE))
    if not others:
        pairs = [word for key, value in labels.items() for word in ("--label", f"{key}={value}")]
        chosen = ["--host", host] if host else pairs or ["--all"]
        submit = f"apufleet submit benchmark {shlex.join(chosen)}"
        return f"No benchmark has been timed{where} yet. Run some with `{submit}`."
    if wider := list(client.history(patterns, host=host, labels=labels, points=1, limit=_SAMPLE)):
        places = sorted({f"runtime {each.runtime} on {each.device}" for each in wider})
        return f"No history{where} for that runtime and device, only for {', '.join(places)}."
    cases = sorted({series.case_id for series in others})
    near = difflib.get_close_matches(patterns[0][:256], cases) if patterns else []
    hint = f"Did you mean {' or '.join(near)}?" if near else f"Try one such as {cases[0]}."
    return f"No timed case{where} matches {' or '.join(map(quoted, patterns))}. {hint}"
