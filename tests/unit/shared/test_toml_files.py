import msgspec
import pytest

from apufleet.errors import InvalidInput
from apufleet.toml_files import convert, read_toml


class Table(msgspec.Struct):
    cache_size: int = 0


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_are_read_as_editors_save_them(tmp_path, encoding, newline):
    path = tmp_path / "a.toml"
    path.write_bytes(f'name = "é"{newline}seed = 1'.encode(encoding))
    assert read_toml(path) == {"name": "é", "seed": 1}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"a = 1\nb = '\xe9'", "line 2 is not UTF-8"),
        ("name = \u201cx\u201d\n".encode(), "curly quotes"),
        (b"timeout = 5m\n", "need quotes"),
        (b"#" * (2 << 20), "larger than 1 MiB"),
        (b"a = " + b"[" * 100_000, "at most 32 deep"),
        (b"a = " + b"{a=" * 100_000, "at most 32 deep"),
        (b"a = " + b"[" * 40 + b"]" * 40, "at most 32 deep"),
        (b"a." * 100_000 + b"a = 1", "at most 32 deep"),
        (b"[" + b"a." * 100_000 + b"a]", "at most 32 deep"),
        (b"a = {" + b"a." * 100_000 + b"a = 1}", "at most 32 deep"),
        (b"[" * 100_000, "line 1"),
        (b"a = " + b"9" * 5000, "too many digits"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_errors_name_the_file_and_the_cause(tmp_path, content, cause):
    path = tmp_path / "a.toml"
    if content:
        path.write_bytes(content)
    with pytest.raises(InvalidInput, match=f"a.toml: .*{cause}"):
        read_toml(path)


def test_a_syntax_error_does_not_repeat_a_password(tmp_path):
    (path := tmp_path / "a.toml").write_text("db = postgresql://me:secret@localhost/db\n")
    with pytest.raises(InvalidInput, match="starts 'db'") as error:
        read_toml(path)
    assert "secret" not in str(error.value)


def test_tables_are_typed(tmp_path):
    assert convert({"cache-size": 3}, Table, tmp_path, "t") == Table(3)
    with pytest.raises(InvalidInput, match=r"t\.cache_size: expected a whole number"):
        convert({"cache_size": "3"}, Table, tmp_path, "t")
    with pytest.raises(InvalidInput, match="did you mean 'cache_size'"):
        convert({"cachesize": 3}, Table, tmp_path, "t")
