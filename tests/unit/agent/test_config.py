from pathlib import Path

import pytest

from apufleet.errors import InvalidInput
from apufleet.toml_files import read_toml
from apufleet_agent.config.runtimes import Flags, load_runtimes
from apufleet_agent.daemon.stream import retry_delay


def load(tmp_path, text, python=None, device=None):
    (path := tmp_path / "agent.toml").write_text(text)
    return load_runtimes((path, read_toml(path)), Flags(python, device=device))


def test_the_first_runtime_is_the_default_unless_python_is_given(tmp_path):
    text = '[runtimes.b]\npython = "venv/bin/python"\n[runtimes.a]\nimage = "i"\ndevice = "GPU:1"'
    runtimes = load(tmp_path, text, device="cpu")
    assert list(runtimes) == ["b", "a"]
    assert (runtimes["b"].python, runtimes["b"].device) == (f"{tmp_path}/venv/bin/python", "cpu")
    assert (runtimes["a"].engine, runtimes["a"].device) == ("docker", "gpu:1")
    assert list(load(tmp_path, text, python=Path("python3"))) == ["default", "b", "a"]


def test_named_by_kind_a_runtime_keeps_its_name_when_another_comes():
    llama = Flags(llama_cpp=Path("/opt/llama"), by_kind=True)
    assert list(load_runtimes(None, llama)) == ["llama-cpp"]
    assert list(load_runtimes(None, llama._replace(python=Path("python3")))) == [
        "torch",
        "llama-cpp",
    ]


def test_an_environment_stands_for_its_interpreter(tmp_path):
    assert load(tmp_path, "", python=tmp_path)["default"].python == f"{tmp_path}/bin/python"


def test_a_variable_may_be_a_bare_number(tmp_path):
    runtimes = load(tmp_path, '[runtimes.a]\npython = "python3"\nenv.HSA_ENABLE_SDMA = 0')
    assert runtimes["a"].env == {"HSA_ENABLE_SDMA": "0"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[runtimes.a]\npyton = "x"', "runtimes.a: unknown key 'pyton'; did you mean 'python'"),
        ("[runtimes.a]\npython = 3", "runtimes.a.python: expected text in quotes"),
        ("[runtimes.a]", "runtimes.a: needs python"),
        ('[runtimes.a]\nengine = "podman"', "runtimes.a: engine and arguments are for a container"),
        ('[runtimes.a]\nimage = "i"\ndevice = "cuda"', "runtimes.a: unknown device 'cuda'"),
        ('[runtimes.a]\nimage = "i"\narguments = "-v"', "runtimes.a.arguments: expected a list"),
        ('[runtimes."../a"]\nimage = "i"', "runtime name '../a' must start with"),
        ('[[runtimes]]\nimage = "i"', "runtimes: give each runtime a table"),
    ],
)
def test_a_bad_runtime_names_the_file_the_key_and_the_cause(tmp_path, text, message):
    with pytest.raises(InvalidInput) as raised:
        load(tmp_path, text)
    assert str(raised.value).startswith(f"{tmp_path}/agent.toml: ")
    assert message in str(raised.value)


def test_retries_back_off_with_jitter_up_to_a_ceiling():
    assert retry_delay(0, 1) < retry_delay(3, 1) < retry_delay(10_000, 1) == 30
    assert 0 < retry_delay(5, 0) < retry_delay(5, 1) / 5
