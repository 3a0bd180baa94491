"""The committed dashboards, and their queries as Grafana would send them."""

import json
import re

from tests.support.programs import ROOT

DASHBOARDS = {
    path.stem: json.loads(path.read_text())
    for path in sorted((ROOT / "deploy/grafana/dashboards").glob("*.json"))
}


def panels(board):
    return [panel for panel in board["panels"] if panel["type"] != "row"]


def panel(name, title):
    [found] = [each for each in panels(DASHBOARDS[name]) if each["title"] == title]
    return found


def words(name, title):
    """The word that a panel shows for each number."""
    config = panel(name, title)["fieldConfig"]
    settings = {s["id"]: s["value"] for each in config["overrides"] for s in each["properties"]}
    [mapping] = (config["defaults"] | settings)["mappings"]
    return {int(number): shown["text"] for number, shown in mapping["options"].items()}


def variables(board):
    return {each["name"]: each for each in board["templating"]["list"]}


def expressions(board):
    own = [target["expr"] for each in panels(board) for target in each["targets"]]
    return own + [each["expr"] for each in board["annotations"]["list"]]


def interpolated(text, board, **chosen):
    """A variable that is not chosen is on "All". The escaping is the Prometheus data source's."""
    known = variables(board)

    def value(match):
        name = match[1]
        if name in ("__rate_interval", "__interval"):
            return "1m"
        if name not in chosen:
            return known[name]["allValue"]
        if not known[name]["multi"]:
            return chosen[name]
        return (
            "("
            + "|".join(re.sub(r"[$^*{}\[\]+?.()|]", r"\\\\\g<0>", v) for v in chosen[name])
            + ")"
        )

    return re.sub(r"\$([a-z_]+)", value, text)
