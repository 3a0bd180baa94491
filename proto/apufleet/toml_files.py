"""TOML files as people save them, with errors that name the file, the key and the cause."""

import codecs
import re
import tomllib
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from apufleet.errors import InvalidInput, unknown

T = TypeVar("T")

_MAX_BYTES = 1 << 20
_TYPE_WORDS = {
    "str": "text in quotes",
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "array": "a list",
    "object": "a table",
}


def read_toml(path: Path) -> dict[str, Any]:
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
    lines = re.split(r"\r\n|\r|\n", text)
    try:
        return tomllib.loads("\n".join(lines))
    except tomllib.TOMLDecodeError as error:
        raise InvalidInput(f"{path}: {error}{_quote_line(str(error), lines)}") from None


def convert(value: object, kind: type[T], path: Path, key: str) -> T:
    """The table at `key` as a msgspec Struct. Its keys may be written with '-' or '_'."""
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


def _quote_line(message: str, lines: list[str]) -> str:
    match = re.search(r"at line (\d+)", message)
    if not match:
        return ""
    line = lines[int(match[1]) - 1].strip()
    # Only the key is repeated: the value may be a URL with a password.
    place = f"; the line starts {line.partition('=')[0].strip()[:60]!r}"
    if re.search("[\u2018\u2019\u201c\u201d]", line):
        return f"{place} and has curly quotes, where TOML needs straight ones"
    if "\u00a0" in line:
        return f"{place} and has a no-break space, where TOML needs a plain one"
    if re.search(r"=\s*[^\s\"'\[{]", line):
        return f"{place}; text and values with a unit need quotes"
    return place
