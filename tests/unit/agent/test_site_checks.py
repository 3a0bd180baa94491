"""[checks.NAME] tables, and what is wrong with them."""

import tomllib

import pytest

from apufleet.errors import InvalidInput
from apufleet.parameters import values_for
from apufleet_agent.config.installation import Installation

SOURCE = b"def cases(plan):\n    return []\n"
TABLE = '[checks.mine]\nfile = "mine.py"\nsummary = "Ours."\n'
PARAMETER = f"{TABLE}[checks.mine.parameters.n]\n"


def load(directory, text=TABLE, source=SOURCE):
    (directory / "mine.py").write_bytes(source)
    return Installation.load((directory / "agent.toml", tomllib.loads(text)), directory)


def test_a_check_joins_the_catalogue_with_typed_parameters(tmp_path):
    text = f'{TABLE}suites = ["quick"]\n[checks.mine.parameters.n]\ntype = "size"\nmany = true\n'
    catalogue = load(tmp_path, f'{text}default = ["1KiB", 7]\nmaximum = "1MiB"').catalogue()
    assert values_for(catalogue.checks[-1], {}, "cpu") == {"n": [1024, 7]}
    assert [suite.name for suite in catalogue.suites if "mine" in suite.checks] == ["quick", "deep"]


def test_a_file_saved_on_windows_is_read(tmp_path):
    installation = load(tmp_path, source=b"\xef\xbb\xbf" + SOURCE.replace(b"\n", b"\r\n"))
    assert installation.code_of("mine")["source"] == SOURCE.decode()


@pytest.mark.parametrize(
    ("text", "source", "said"),
    [
        (
            TABLE.replace("mine.py", "no.py"),
            SOURCE,
            "checks.mine.file: cannot read .*no.py: No such",
        ),
        (TABLE, b"x = 1\ndef cases(:\n", "checks.mine.file: .*mine.py, line 2: invalid syntax"),
        (TABLE, b"def case(plan): cases\n", "checks.mine.file: .* defines no function cases"),
        (TABLE, SOURCE + b"# \xff\n", "checks.mine.file: .* is not Python in UTF-8"),
        (TABLE.replace("s.mine", "s.soak"), SOURCE, "checks.soak: the name 'soak' is built in"),
        (TABLE.replace("s.mine", "s.deep"), SOURCE, "checks.deep: the name 'deep' is built in"),
        (TABLE.replace("s.mine", 's."a/b"'), SOURCE, "checks.a/b: the name 'a/b' must start"),
        (TABLE + 'suites = ["quik"]', SOURCE, "checks.mine.suites: unknown suite 'quik'"),
        (TABLE + 'kind = "speed"', SOURCE, "checks.mine.kind: unknown kind"),
        (TABLE + 'fiel = ""', SOURCE, "checks.mine: unknown key 'fiel'"),
        ('checks = ["mine"]', SOURCE, "checks: give each check a table"),
        (PARAMETER + 'type = "float"', SOURCE, "checks.mine.parameters.n: unknown type"),
        (PARAMETER + 'type = "choice"', SOURCE, "checks.mine.parameters.n: choices and"),
        (PARAMETER + 'type = "integer"\ndefault = "x"', SOURCE, "checks.mine.* not a whole number"),
    ],
)
def test_a_mistake_is_named_with_its_file_and_key(tmp_path, text, source, said):
    with pytest.raises(InvalidInput, match=f"agent.toml: {said}"):
        load(tmp_path, text, source)
