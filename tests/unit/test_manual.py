"""The manual's links and paths lead somewhere, and the programs have its commands."""

import re
import shlex
import tomllib

import click
import pytest

from apufleet_agent.main import main as agent
from apufleet_cli.main import main as cli
from apufleet_collector.main import main as collector
from tests.support.programs import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PROGRAMS = {program.name: program for program in (agent, cli, collector)}
PACKAGES = {path.parent.name: path.parent for path in ROOT.glob("*/apufleet*/__init__.py")}
ARCHITECTURE = (ROOT / "docs/architecture.md").read_text()
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def links(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    return [target for target in re.findall(r"\]\(([^)\s]+)\)", prose) if "://" not in target]


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@each_page
def test_links_lead_somewhere(page):
    for link in links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_leads_to_every_page():
    linked = {ROOT / link.partition("#")[0] for link in links(PAGES[0])}
    assert [page.name for page in PAGES[1:] if page not in linked] == []


@each_page
def test_paths_in_the_source_exist(page):
    paths = re.findall(
        r"`((?:agent|collector|deploy|proto|scripts|tests)/[a-z_][\w./-]*)`", page.read_text()
    )
    assert [path for path in paths if "VERSION" not in path and not (ROOT / path).exists()] == []


def test_pages_that_other_files_name_exist():
    folders = ("agent", "collector", "deploy", "proto", "scripts", "tests")
    files = (path for folder in folders for path in (ROOT / folder).rglob("*"))
    # A release's samples never change.
    texts = (
        p.read_bytes()
        for p in files
        if p.is_file() and not {"released", "__pycache__"} & {*p.parts}
    )
    named = {
        name.decode() for text in texts for name in re.findall(rb"(?<![\w/])docs/[\w/-]+\.md", text)
    }
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []


@pytest.mark.parametrize("daemon", ["apufleet_agent", "apufleet_collector"])
def test_the_map_has_each_folder_in_its_layer(daemon):
    folders = {path.parent.name for path in PACKAGES[daemon].glob("*/__init__.py")}
    section = re.search(rf"### In `\w+/{daemon}/`(.*?)\n#", ARCHITECTURE, re.S)[1]
    rows = [
        set(re.findall(r"`(\w+)/`", row)) for row in re.findall(r"^\| (`.*?) \|", section, re.M)
    ]
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"][
        "contracts"
    ]
    layers = next(each["layers"] for each in contracts if each.get("containers") == [daemon])
    assert rows == [row for layer in layers if (row := folders & set(layer.split(" | ")))]
    assert set().union(*rows) == folders


def test_the_path_of_a_job_names_real_modules():
    steps = re.findall(r"^\| `(apufleet_\w+)` \|.*\| (.*) \|$", ARCHITECTURE, re.M)
    assert steps
    for package, modules in steps:
        for module in re.findall(r"`(.*?)`", modules):
            assert (PACKAGES[package] / module).is_file(), module


@each_page
def test_commands_and_their_options_exist(page):
    blocks = "\n".join(re.findall(r"```(?:sh)?\n(.*?)```", page.read_text(), re.S))
    for line in re.findall(r"^(?:sudo )?(apufleet\S* .*)", blocks.replace("\\\n", ""), re.M):
        name, *words = shlex.split(re.split(r" \| | -- | && ", line)[0], comments=True)
        if not (command := PROGRAMS.get(name)) or not re.fullmatch("[a-z-]+", words[0]):
            continue
        while isinstance(command, click.Group):
            assert command.name != name or words[0] in command.commands, line
            named = words and words[0] in command.commands
            command = command.commands[words.pop(0) if named else command._default]
        known = {flag for option in command.params for flag in option.opts} | {"--help"}
        assert {word.partition("=")[0] for word in words if word.startswith("--")} <= known, line
