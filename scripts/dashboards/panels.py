"""The few kinds of panel from which the dashboards are made."""

from collections.abc import Mapping, Sequence
from typing import Any

from grafana_foundation_sdk.builders import common, dashboard, stat, statetimeline, timeseries
from grafana_foundation_sdk.builders import table as tables
from grafana_foundation_sdk.models import common as options
from grafana_foundation_sdk.models import dashboard as model

from scripts.dashboards import queries

# Best first, so that the worst has the highest number.
VERDICTS = {"skip": "text", "pass": "green", "warn": "yellow", "error": "orange", "fail": "red"}
HEALTHS = {
    "healthy": "green",
    "degraded": "yellow",
    "stale": "blue",
    "untested": "orange",
    "failing": "red",
}
STATES = {
    "idle": "green",
    "resident": "blue",
    "busy": "purple",
    "held": "yellow",
    "unknown": "orange",
    "offline": "red",
}


def steps(base: str, *above: tuple[float, str]) -> dashboard.ThresholdsConfig:
    found = [model.Threshold(None, base), *(model.Threshold(*step) for step in above)]
    return dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(found)


def words(colours: Mapping[str, str]) -> list[model.ValueMapping]:
    """Undoes queries.numbered."""
    results = {
        str(place): model.ValueMappingResult(word, colour, index=place)
        for place, (word, colour) in enumerate(colours.items(), 1)
    }
    return [model.ValueMap(results)]


def setting(name: str, value: object) -> model.DynamicConfigValue:
    return model.DynamicConfigValue(name, value)


def coloured(colour: str) -> model.DynamicConfigValue:
    return setting("color", {"mode": "fixed", "fixedColor": colour})


def _panel(
    panel: Any, title: str, about: str, unit: str, width: int, targets: Sequence[Any]
) -> Any:
    named = [target.ref_id(chr(ord("A") + place)) for place, target in enumerate(targets)]
    panel.title(title).description(about).unit(unit).span(width)
    return panel.datasource(queries.SOURCE).targets(named)


def number(
    title: str,
    about: str,
    expression: str,
    unit: str = "none",
    colours: dashboard.ThresholdsConfig | None = None,
) -> stat.Panel:
    return (
        _panel(stat.Panel(), title, about, unit, 4, [queries.now(expression)])
        .height(4)
        .thresholds(colours or steps("text"))
        .color_scheme(dashboard.FieldColor().mode(model.FieldColorModeId.THRESHOLDS))
        .color_mode(options.BigValueColorMode.VALUE)
        .graph_mode(options.BigValueGraphMode.NONE)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
    )


def chart(
    title: str, about: str, unit: str, lines: Mapping[str, str], width: int = 8
) -> timeseries.Panel:
    """`lines` has an expression for each legend."""
    targets = [queries.over_time(expression, legend) for legend, expression in lines.items()]
    legend = common.VizLegendOptions().show_legend(True).calcs([])
    legend.display_mode(options.LegendDisplayMode.LIST).placement(options.LegendPlacement.BOTTOM)
    tooltip = common.VizTooltipOptions().mode(options.TooltipDisplayMode.MULTI)
    return (
        _panel(timeseries.Panel(), title, about, unit, width, targets)
        .height(8)
        .color_scheme(dashboard.FieldColor().mode(model.FieldColorModeId.PALETTE_CLASSIC))
        .line_width(2)
        .fill_opacity(6)
        .show_points(options.VisibilityMode.NEVER)
        .legend(legend)
        .tooltip(tooltip.sort(options.SortOrder.DESCENDING))
    )


def stacked(panel: timeseries.Panel) -> timeseries.Panel:
    stacking = common.StackingConfig().mode(options.StackingMode.NORMAL).group("A")
    return panel.stacking(stacking).fill_opacity(45).line_width(1).min(0)


def timeline(
    title: str, about: str, expression: str, legend: str, colours: Mapping[str, str]
) -> statetimeline.Panel:
    target = queries.over_time(expression, legend)
    return (
        _panel(statetimeline.Panel(), title, about, "none", 24, [target])
        .height(4)
        .mappings(words(colours))
        # With colours from thresholds, this panel would show their ranges in place of the words.
        .color_scheme(dashboard.FieldColor().mode(model.FieldColorModeId.FIXED).fixed_color("text"))
        .merge_values(True)
        .show_value(options.VisibilityMode.AUTO)
        .fill_opacity(70)
        .legend(common.VizLegendOptions().show_legend(False))
    )


def table(
    title: str,
    about: str,
    expression: str,
    columns: Mapping[str, str],
    unit: str = "none",
    width: int = 12,
) -> tables.Panel:
    """`columns` has a heading for each label, and for "Value", whose unit is given, if shown."""
    panel = _table(title, about, expression, width)
    if "Value" in columns:
        panel.override_by_name(columns["Value"], [setting("unit", unit)])
    hidden = {name: True for name in ("Time", "Value") if name not in columns}
    return _organized(panel, columns, hidden)


def matrix(title: str, about: str, expression: str, column: str) -> tables.Panel:
    """A row for each host and a column for each value of a label, with verdicts in the cells."""
    pivot = {"rowField": "host", "columnField": column, "valueField": "Value", "emptyValue": "null"}
    panel = _table(title, about, expression, 24)
    panel.with_transformation(model.DataTransformerConfig("groupingToMatrix", options=pivot))
    cells = [
        setting("unit", "none"),
        setting("mappings", words(VERDICTS)),
        setting("custom.cellOptions", {"type": "color-text"}),
        setting("custom.align", "center"),
        setting("custom.minWidth", 90),
        setting("noValue", "-"),
    ]
    panel.override_by_field_type("number", cells)
    return _organized(panel, {f"host\\{column}": "Host"}, {})


def painted(panel: tables.Panel, heading: str, *more: model.DynamicConfigValue) -> tables.Panel:
    """Show a column in the colours of its thresholds or mappings."""
    cell = setting("custom.cellOptions", {"type": "color-text"})
    return panel.override_by_name(heading, [cell, *more])


def _table(title: str, about: str, expression: str, width: int) -> tables.Panel:
    # Under any other unit, even "none", Grafana formats a label that looks like a number as one.
    return (
        _panel(tables.Panel(), title, about, "string", width, [queries.rows(expression)])
        .height(10)
        .show_header(True)
        .cell_height(options.TableCellHeight.SM)
        .filterable(True)
        .thresholds(steps("text"))
        .color_scheme(dashboard.FieldColor().mode(model.FieldColorModeId.THRESHOLDS))
    )


def _organized(
    panel: tables.Panel, columns: Mapping[str, str], hidden: Mapping[str, bool]
) -> tables.Panel:
    layout = {
        "excludeByName": hidden,
        "indexByName": {name: place for place, name in enumerate(columns)},
        "renameByName": columns,
    }
    panel.with_transformation(model.DataTransformerConfig("organize", options=layout))
    if "Host" in columns.values():
        url = "/d/apufleet-host?${datasource:queryparam}&var-host=${__value.text:percentencode}"
        panel.override_by_name("Host", [setting("links", [{"title": "Open the host", "url": url}])])
    return panel
