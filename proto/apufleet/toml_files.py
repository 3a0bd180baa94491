"""TOML files as people save them, with errors that name the file, the key and the cause."""

import codecs
import contextlib
import re
import tomllib
from pathlib import Path
from typing import Any, TypeVar

from apufleet.errors import InvalidInput, unknown, without_urls

T = TypeVar("T")

_MAX_BYTES = 1 << 20
_MAX_DEPTH = 32
_TOO_DEEP = f"lists and tables can be nested at most {_MAX_DEPTH} deep"
_KEY_PART = r"""(?:[\w-]++|"[^"]*+"|'[^']*+')\s*+\.\s*+"""
_LONG_KEY = re.compile(rf"(?:^[\s\[]*+|[{{,]\s*+)(?:{_KEY_PART}){{{_MAX_DEPTH}}}")
_TYPE_WORDS = {
    "str": "text in quotes",
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "array": "a list",
    "object": "a table",
}


def read_toml(path: Path) -> dict[str, Any]:
    return parse_lines(read_lines(path), path)


def read_lines(path: Path) -> list[str]:
    try:
        with path.open("rb") as file:
            raw = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise InvalidInput(f"{path}: {error.strerror}") from None
    if len(raw) > _MAX_BYTES:
        raise InvalidInput(f"{path}: larger than 1 MiB, so not a config file")
    utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        number = raw[: error.start].count(b"\n") + 1
        raise InvalidInput(f"{path}: line {number} is not UTF-8; save the file as UTF-8") from None
    return re.split(r"\r\n|\r|\n", text)


def parse_lines(lines: list[str], path: Path) -> dict[str, Any]:
    # tomllib's time and memory grow with the square of the parts of one key.
    if any(map(_LONG_KEY.search, lines)):
        raise InvalidInput(f"{path}: {_TOO_DEEP}")
    try:
        document = tomllib.loads("\n".join(lines))
    except tomllib.TOMLDecodeError as error:
        raise InvalidInput(f"{path}: {error}{_quote_line(str(error), lines)}") from None
    except RecursionError:
        raise InvalidInput(f"{path}: {_TOO_DEEP}") from None
    except ValueError:
        raise InvalidInput(f"{path}: a number has too many digits") from None
    if _is_too_deep(document):
        raise InvalidInput(f"{path}: {_TOO_DEEP}")
    return document


def _is_too_deep(value: object, room: int = _MAX_DEPTH) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return not room or any(_is_too_deep(item, room - 1) for item in items)


def convert(value: object, kind: type[T], path: Path, key: str) -> T:
    """The table at `key` as a msgspec Struct. Its keys may be written with '-' or '_'."""
    # Every command imports this module, and few need msgspec.
    import msgspec

    if isinstance(value, dict):
        value = {name.replace("-", "_"): item for name, item in value.items()}
        fields = [field.encode_name for field in msgspec.structs.fields(kind)]  # type: ignore[arg-type]
        for name in sorted(value.keys() - set(fields)):
            raise InvalidInput(f"{path}: {key}: {unknown('key', name, fields)}")
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        cause, _, place = str(error).partition(" - at `$")
        cause = re.sub(r"`(\w+)( \| null)?`", lambda m: _TYPE_WORDS.get(m[1], m[1]), cause)
        cause = cause[0].lower() + cause[1:]
        raise InvalidInput(f"{path}: {key}{place.rstrip('`')}: {cause}") from None


def line_of(lines: list[str], *key: str) -> int | None:
    """The number of the line that sets this key or, failing that, the nearest table around it."""
    table: list[str] = []
    best, number = 0, None
    for at, line in enumerate(map(str.strip, lines), start=1):
        is_header = line.startswith("[")
        if not (parts := _key_parts(line if is_header else line.partition("=")[0] + "= 0")):
            continue
        if is_header:
            table, parts = parts, []
        shared = list(zip([*table, *parts], key, strict=False))
        if len(shared) > best and all(written == wanted for written, wanted in shared):
            best, number = len(shared), at
    return number


def as_pairs(table: dict[str, object], prefix: str = "") -> list[str]:
    """A table as the K=V words of a command line."""
    # TOML reads the unquoted key matmul.sizes as a table within a table.
    return [
        pair
        for key, item in table.items()
        for pair in (
            as_pairs(item, f"{prefix}{key}.")
            if isinstance(item, dict)
            else [f"{prefix}{key}={as_text(item)}"]
        )
    ]


def as_text(value: object) -> str:
    """A value as it would be typed on a command line."""
    if isinstance(value, dict):
        raise InvalidInput("expected a value, not a table")
    if isinstance(value, list):
        return ",".join(map(as_text, value))
    if "\0" in str(value):
        raise InvalidInput("has a NUL character")
    return str(value).lower() if isinstance(value, bool) else str(value)


def _key_parts(line: str) -> list[str]:
    parts = []
    with contextlib.suppress(ValueError, RecursionError):
        value: object = tomllib.loads(line)
        while isinstance(value, dict) and value:
            name, value = value.popitem()
            parts.append(name)
    return parts


def _quote_line(message: str, lines: list[str]) -> str:
    match = re.search(r"at line (\d+)", message)
    if not match:
        return ""
    line = lines[int(match[1]) - 1].strip()
    # Only the key is repeated: the value may be a URL with a password.
    place = f"; the line starts {without_urls(line.partition('=')[0].strip())[:60]!r}"
    if re.search("[\u2018\u2019\u201c\u201d]", line):
        return f"{place} and has curly quotes, where TOML needs straight ones"
    if "\u00a0" in line:
        return f"{place} and has a no-break space, where TOML needs a plain one"
    if re.search(r"=\s*[^\s\"'\[{]", line):
        return f"{place}; text and values with a unit need quotes"
    return place
