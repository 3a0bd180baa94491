"""What surrounds the panels: variables, links and annotations."""

from collections.abc import Mapping, Sequence
from typing import Any

from grafana_foundation_sdk.builders import dashboard
from grafana_foundation_sdk.models import dashboard as model

from scripts.dashboards.queries import SOURCE, anywhere

_TITLES = ("Fleet", "Host", "Benchmarks")
# That of Grafana 11.0. A later Grafana migrates a dashboard as it loads it.
_SCHEMA = 39
_BOTH_JOBS = '__name__=~"apufleet_agent_info|apufleet_collector_info"'


def variable(name: str, selector: str, *, several: bool = True) -> dashboard.QueryVariable:
    query = f"label_values({selector}, {name})"
    found = (
        dashboard.QueryVariable(name)
        .label(name.capitalize())
        .datasource(SOURCE)
        .query({"query": query, "refId": name})
        .definition(query)
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.ALPHABETICAL_ASC)
    )
    if several:
        # Or "All" would spell out a thousand names in each query.
        found.multi(True).include_all(True).all_value(".+")
        found.current(model.VariableOption(True, ["All"], ["$__all"]))
    return found


def annotation(
    name: str, colour: str, expression: str, title: str, text: str
) -> dashboard.AnnotationQuery:
    found = dashboard.AnnotationQuery().name(name).datasource(SOURCE).enable(True).hide(False)
    return found.icon_color(colour).expr(expression).title_format(title).text_format(text)


# The labels of apufleet_stack_info that are versions, with their headings.
VERSIONS = {
    "kernel": "Kernel",
    "rocm": "ROCm",
    "hip": "HIP",
    "torch": "torch",
    "llama_cpp": "llama.cpp",
    "mesa": "Mesa",
    "ollama": "Ollama",
    "server": "Server",
}


def stack_changes(changes: str, stacks: str) -> dashboard.AnnotationQuery:
    versions = ", ".join(VERSIONS)
    joined = f"{changes} * on (job, instance, host, runtime) group_left ({versions}) {stacks}"
    return annotation(
        "Stack changes",
        "orange",
        # The value is the time, in milliseconds.
        f"1000 * max by (host, runtime, {versions}) ({joined})",
        "New stack on {{host}}, in {{runtime}}",
        "kernel {{kernel}}, testing {{torch}}{{llama_cpp}}{{ollama}}{{server}} {{mesa}}",
    ).use_value_for_time(True)


def assemble(
    title: str,
    about: str,
    span: str,
    refresh: str,
    sections: Mapping[str, Sequence[Any]],
    variables: Sequence[dashboard.QueryVariable] = (),
    annotations: Sequence[dashboard.AnnotationQuery] = (),
) -> model.Dashboard:
    """`sections` has the panels under each heading. An empty heading makes no row."""
    board = dashboard.Dashboard(f"apufleet / {title}").uid(f"apufleet-{title.lower()}")
    board.description(about).tags(["apufleet"]).time(f"now-{span}", "now").refresh(refresh)
    board.readonly().tooltip(model.DashboardCursorSync.CROSSHAIR)
    for each in (
        dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"),
        variable("job", f"{{{_BOTH_JOBS}}}"),
        variable("instance", f'{{{_BOTH_JOBS}, job=~"$job"}}'),
        variable("host", _hosts(), several=title != "Host"),
        *variables,
    ):
        board.with_variable(each)
    board.annotations(list(annotations))
    board.links([_link(title, other) for other in _TITLES if other != title])
    for heading, panels in sections.items():
        if heading:
            board.with_row(dashboard.Row(heading))
        for panel in panels:
            board.with_panel(panel)
    built = board.build()
    built.schema_version = _SCHEMA
    for number, panel in enumerate(built.panels, 1):
        panel.id_val = number
    # The builders put all of these away in a menu.
    for control in (*built.links, *built.annotations.list_val):
        control.placement = None
    return built


def _hosts() -> str:
    """Agents with no collector too."""
    return anywhere("", '__name__=~"apufleet_host_online|apufleet_agent_info"')


def _link(origin: str, title: str) -> dashboard.DashboardLink:
    url = f"/d/apufleet-{title.lower()}?${{datasource:queryparam}}"
    # The Host dashboard cannot take "All", and the Fleet one is of little use for one host.
    url += "&${host:queryparam}" if title == "Benchmarks" else ""
    link = dashboard.DashboardLink(title).type(model.DashboardLinkType.LINK).icon("dashboard")
    return link.url(url).keep_time("Benchmarks" not in (origin, title))
