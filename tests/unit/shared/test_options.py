"""Flags, variables and config files, through a small program that has the job options."""

from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from apufleet import __version__
from apufleet.errors import Unavailable
from apufleet.job_options import job_options
from apufleet.options import Program, ProgramPath
from apufleet.v1.job_pb2 import JobSpec


@click.group("program", cls=Program)
def program():
    pass


@program.command()
@click.argument("names", nargs=-1)
@click.option("--python", type=ProgramPath())
@job_options
def run(**options):
    click.get_current_context().obj.update(options)


@program.command()
@click.option("--fast", is_flag=True)
def other(fast):
    raise KeyboardInterrupt if fast else Unavailable("no luck")


@pytest.fixture
def invoke(tmp_path):
    def invoke(*arguments, config=None, env=None):
        if config is not None:
            (tmp_path / "c.toml").write_text(config)
            arguments += ("--config", str(tmp_path / "c.toml"))
        seen = {}
        result = CliRunner().invoke(program, arguments, env=env, obj=seen, catch_exceptions=False)
        result.seen = seen
        return result

    return invoke


def test_job_options_make_a_spec(invoke):
    typed = (
        "run a,b c --runtime r --device GPU:1,cpu --param sizes=1,2 --case a/* --env A=1 "
        "--variant default --variant HIP_VISIBLE_DEVICES=0,1,B=2 --seed 0 --timeout 1m30s"
    )
    assert invoke(*typed.split()).seen["spec"] == JobSpec(
        checks=["a", "b", "c"],
        runtime="r",
        devices=["gpu:1", "cpu"],
        params={"sizes": "1,2"},
        cases=["a/*"],
        env={"A": "1"},
        variants=[{}, {"env": {"HIP_VISIBLE_DEVICES": "0,1", "B": "2"}}],
        seed=0,
        timeout={"seconds": 90},
    )


def test_a_flag_beats_a_variable_which_beats_the_file(invoke):
    config, env = "seed = 1\nfast = true", {"APUFLEET_SEED": "2"}
    assert invoke("run", config=config).seen["spec"].seed == 1
    assert invoke("run", config=config, env=env).seen["spec"].seed == 2
    assert invoke("--seed", "3", "run", config=config, env=env).seen["spec"].seed == 3


def test_tables_and_lists_in_a_file(invoke):
    config = 'variants = [{A = 1, B = 2}]\ndevice = ["gpu", "cpu"]\n[params]\nmatmul.sizes = [1, 2]'
    assert invoke("run", config=config).seen["spec"] == JobSpec(
        variants=[{"env": {"A": "1", "B": "2"}}],
        devices=["gpu", "cpu"],
        params={"matmul.sizes": "1,2"},
    )


def test_a_variable_holds_several_values(invoke):
    spec = invoke("run", env={"APUFLEET_PARAM": "a=1 'b=2, 3'"}).seen["spec"]
    assert dict(spec.params) == {"a": "1", "b": "2, 3"}


def test_paths_to_programs(invoke, tmp_path):
    assert invoke("run", config='python = "env/py"').seen["python"] == tmp_path / "env/py"
    assert invoke("run", config='python = "python3"').seen["python"] == Path("python3")
    assert invoke("run", "--python", "./python").seen["python"] == Path.cwd() / "python"


@pytest.mark.parametrize(
    ("arguments", "config", "cause"),
    [
        ([], "seeed = 1", "c.toml: unknown key 'seeed'; did you mean 'seed'"),
        ([], "timeout = 5", "c.toml: timeout: '5' needs a unit"),
        ([], "seed = [1, 2]", "c.toml: seed: expected one value"),
        ([], "runtime = true", "c.toml: runtime: expected a value"),
        (["--param", "a=1", "--param", "a=2"], None, "gives a twice"),
        (["--param", "a"], None, "not of the form KEY=VALUE"),
        (["caf\udce9"], None, "not valid UTF-8"),
    ],
)
def test_mistakes_exit_with_2_and_their_cause(invoke, arguments, config, cause):
    result = invoke("run", *arguments, config=config)
    assert result.exit_code == 2
    assert cause in result.stderr


def test_a_variable_that_is_not_utf8_is_refused(invoke):
    result = invoke("run", env={"APUFLEET_RUNTIME": "caf\udce9"})
    assert result.exit_code == 2
    assert "APUFLEET_RUNTIME is not valid UTF-8" in result.stderr


def test_other_endings_are_not_mistaken_for_a_failed_check(invoke):
    result = invoke("other")
    assert (result.exit_code, result.stderr) == (3, "Error: no luck\n")
    assert invoke("other", "--fast").exit_code == 130


def test_version(invoke):
    assert invoke("--version").stdout == f"program {__version__}\n"


@program.command()
@click.option("--label", multiple=True)
@click.option("--json", "as_json", is_flag=True)
def listing(**options):
    click.get_current_context().obj.update(options)


@pytest.mark.parametrize(
    "typed", ["listing -l a=b -o json", "-la=b -oJSON listing", "-o json listing -l a=b --json"]
)
def test_short_flags(invoke, typed):
    assert invoke(*typed.split()).seen == {"label": ("a=b",), "as_json": True}


def test_a_typed_format_beats_the_config_and_must_agree_with_json(invoke):
    assert invoke("listing", "-o", "table", config="json = true").seen["as_json"] is False
    assert "conflict" in invoke("listing", "-o", "table", "--json").stderr
    assert "unknown key 'o'" in invoke("listing", config='o = "json"').stderr
