"""GGUF, the format of llama.cpp's models: writes a file, and reads sizes from a file's header."""

import math
import os
import re
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

_MAGIC = b"GGUF"
_ALIGNMENT = 32
# The types of settings, by GGUF's numbers.
_UINT32, _INT32, _FLOAT32, _BOOL, _STRING, _ARRAY = range(4, 10)
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))

# Weights and bytes in a block, by ggml's number for the type of a tensor.
BLOCKS = {
    0: (1, 4), 1: (1, 2), 2: (32, 18), 3: (32, 20), 6: (32, 22), 7: (32, 24), 8: (32, 34),
    10: (256, 84), 11: (256, 110), 12: (256, 144), 13: (256, 176), 14: (256, 210),
    16: (256, 66), 17: (256, 74), 18: (256, 98), 19: (256, 50), 20: (32, 18), 21: (256, 110),
    22: (256, 82), 23: (256, 136), 29: (256, 56), 30: (1, 2), 39: (32, 17),
}  # fmt: skip


def size_of(kind: int, weights: int) -> int:
    """In bytes."""
    per_block, size = BLOCKS[kind]
    return weights // per_block * size


@dataclass(frozen=True)
class Tensor:
    name: str
    kind: int
    shape: tuple[int, ...]  # The fastest dimension first.
    # Its first bytes. The rest is a hole in the file, which reads as zeros and takes no disk.
    content: Callable[[], bytes]


def write_file(path: str | Path, settings: Mapping[str, object], tensors: Sequence[Tensor]) -> None:
    head = _MAGIC + struct.pack("<IQQ", 3, len(tensors), len(settings))
    head += b"".join(_packed(_STRING, key) + _setting(value) for key, value in settings.items())
    offsets, end = [], 0
    for tensor in tensors:
        layout = f"<I{len(tensor.shape)}QIQ"
        head += _packed(_STRING, tensor.name)
        head += struct.pack(layout, len(tensor.shape), *tensor.shape, tensor.kind, end)
        offsets.append(end)
        end += _aligned(size_of(tensor.kind, math.prod(tensor.shape)))
    start = _aligned(len(head))
    with open(path, "wb") as file:
        file.write(head)
        for tensor, offset in zip(tensors, offsets, strict=True):
            file.seek(start + offset)
            file.write(tensor.content())
        file.truncate(start + end)


def _aligned(size: int, alignment: int = _ALIGNMENT) -> int:
    return size + -size % alignment


def _setting(value: object) -> bytes:
    if isinstance(value, list):
        kind = {str: _STRING, int: _INT32, float: _FLOAT32}[type(value[0])]
        items = b"".join(_packed(kind, item) for item in value)
        return struct.pack("<IIQ", _ARRAY, kind, len(value)) + items
    kind = {str: _STRING, int: _UINT32, float: _FLOAT32, bool: _BOOL}[type(value)]
    return struct.pack("<I", kind) + _packed(kind, value)


def _packed(kind: int, value: object) -> bytes:
    if isinstance(value, str):
        return struct.pack("<Q", len(value.encode())) + value.encode()
    return struct.pack("<" + _NUMBERS[kind], value)


@dataclass(frozen=True)
class _Stored:
    shape: tuple[int, ...]
    size: int


@dataclass(frozen=True)
class _Header:
    settings: dict[str, Any]
    tensors: dict[str, _Stored]
    file_size: int


def file_bytes(path: str | Path) -> int:
    """The size of a model on disk, with all its parts."""
    return _read_model(Path(path)).file_size


def bytes_per_token(path: str | Path) -> int:
    """A lower bound on the bytes of weights that generating one token reads.

    Only tensors that are known to be read count, so a new architecture errs on the low side.
    """
    header = _read_model(Path(path))
    # With no output matrix, the embedding table serves as one.
    output = header.tensors.get("output.weight") or header.tensors.get("token_embd.weight")
    total = sum(_read_in_layer(header, name) for name in header.tensors)
    return total + (output.size if output else 0)


_IN_LAYER = re.compile(r"blk\.(\d+)\.((?:attn|ffn|ssm|shortconv|time_mix|channel_mix)[_.].*)")
# Lookup tables, and experts of which no fixed share is used.
_PARTLY_READ = re.compile(r"embd|embed|tid2eid|rel_b|_chexps")
# Early files have a tensor for each expert.
_EXPERTS = re.compile(r"_exps|^ffn_\w+\.\d+\.")


def _read_in_layer(header: _Header, name: str) -> int:
    match = _IN_LAYER.fullmatch(name)
    if not match or _is_skipped(header, int(match[1]), match[2]):
        return 0
    tensor = header.tensors[name]
    if _EXPERTS.search(match[2]) or (match[2].startswith("ffn") and len(tensor.shape) > 2):
        experts = max(_counts(header, "expert_count"))
        used = min(*_counts(header, "expert_used_count"), experts)
        return tensor.size * used // experts if experts else 0
    return tensor.size


def _is_skipped(header: _Header, layer: int, part: str) -> bool:
    # The last layers may be for drafting later tokens, which a plain run leaves out.
    layers = min(_counts(header, "block_count")) - max(_counts(header, "nextn_predict_layers"))
    if layer >= layers or _PARTLY_READ.search(part):
        return True
    if part.startswith(("attn_k.", "attn_v.")):
        return layer >= layers - max(_counts(header, "attention.shared_kv_layers"))
    # Latent attention may be stored both whole and in halves, and only one form is used.
    return part.startswith("attn_kv_b.") and f"blk.{layer}.attn_k_b.weight" in header.tensors


def _counts(header: _Header, key: str) -> list[int]:
    """A setting of the architecture, which may have a value for each layer; 0 if it is absent."""
    value = header.settings.get(f"{header.settings['general.architecture']}.{key}")
    values = value if isinstance(value, tuple) else (value,)
    return [each for each in values if isinstance(each, int) and each >= 0] or [0]


def _read_model(path: Path) -> _Header:
    parts = [_read_part(path)]
    count = parts[0].settings.get("split.count")
    if isinstance(count, int) and count > 1:
        match = re.fullmatch(rf"(.*)-\d{{5}}(-of-{count:05}\.gguf)", path.name)
        if not match:
            raise ValueError(
                f"{path} is one of {count} parts, "
                f"but its name does not end like -00001-of-{count:05}.gguf"
            )
        names = (f"{match[1]}-{number:05}{match[2]}" for number in range(1, count + 1))
        parts = [_read_part(path.with_name(name)) for name in names]
    tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
    if not tensors or "general.architecture" not in parts[0].settings:
        raise ValueError(f"{path} holds no model")
    return _Header(parts[0].settings, tensors, sum(part.file_size for part in parts))


def _read_part(path: Path) -> _Header:
    try:
        # Opening a pipe would wait for ever.
        if path.exists() and not path.is_file():
            raise ValueError("is not a file")
        with path.open("rb") as file:
            return _Parser(file).header()
    except OSError as error:
        raise ValueError(f"{path} cannot be read: {error.strerror}") from None
    except ValueError as error:
        raise ValueError(f"{path} {error}") from None


_CUT_SHORT = "is cut short or damaged"
# Far above any real header, so that a damaged count costs little time and memory.
_MOST_TENSORS = _MOST_SETTINGS = _LONGEST_KEPT = 1 << 16
_MOST_STRINGS = 1 << 22


class _Parser:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._size = os.fstat(file.fileno()).st_size

    def header(self) -> _Header:
        if self._file.read(4) != _MAGIC:
            raise ValueError("is not a GGUF file")
        if (version := self._number("I")) not in (2, 3):
            raise ValueError(f"has GGUF version {version}, and only 2 and 3 can be read")
        tensors, count = self._count("Q", _MOST_TENSORS), self._count("Q", _MOST_SETTINGS)
        settings = {self._string(): self._value(self._number("I")) for _ in range(count)}
        entries = sorted(self._entry() for _ in range(tensors))
        alignment = settings.get("general.alignment", _ALIGNMENT)
        if not isinstance(alignment, int) or alignment < 1:
            raise ValueError("has a damaged header")
        room = self._size - _aligned(self._file.tell(), alignment)
        stored = {}
        for index, (offset, name, kind, shape) in enumerate(entries):
            if kind in BLOCKS:
                size = size_of(kind, math.prod(shape))
            else:
                # A type that is not listed: the room up to the next tensor, less any padding.
                following = entries[min(index + 1, tensors - 1)][0]
                size = max(following - offset - alignment, 0)
            if offset + size > room:
                raise ValueError(_CUT_SHORT)
            stored[name] = _Stored(shape, size)
        return _Header(settings, stored, self._size)

    def _entry(self) -> tuple[int, str, int, tuple[int, ...]]:
        name = self._string()
        shape = self._numbers("Q", self._count("I", 4))
        kind = self._number("I")
        return self._number("Q"), name, kind, shape

    def _value(self, kind: int) -> object:
        """None for what is too long to matter here, such as the vocabulary."""
        if kind == _STRING:
            return self._string()
        if kind != _ARRAY:
            return self._numbers(self._code(kind), 1)[0]
        if (kind := self._number("I")) == _STRING:
            for _ in range(self._count("Q", _MOST_STRINGS)):
                self._string()
            return None
        code, count = self._code(kind), self._number("Q")
        if count <= _LONGEST_KEPT:
            return self._numbers(code, count)
        self._skip(count * struct.calcsize(code))
        return None

    def _code(self, kind: int) -> str:
        if kind not in _NUMBERS:
            raise ValueError("has a damaged header")
        return _NUMBERS[kind]

    def _string(self) -> str:
        if (length := self._number("Q")) <= _LONGEST_KEPT:
            return self._take(length).decode(errors="replace")
        self._skip(length)
        return ""

    def _count(self, code: str, most: int) -> int:
        if (count := self._number(code)) > most:
            raise ValueError("has a damaged header")
        return count

    def _number(self, code: str) -> int:
        return int.from_bytes(self._take(struct.calcsize(code)), "little")

    def _numbers(self, code: str, count: int) -> tuple[Any, ...]:
        return struct.unpack(f"<{count}{code}", self._take(count * struct.calcsize(code)))

    def _take(self, size: int) -> bytes:
        if len(data := self._file.read(size)) < size:
            raise ValueError(_CUT_SHORT)
        return data

    def _skip(self, size: int) -> None:
        if self._file.tell() + size > self._size:
            raise ValueError(_CUT_SHORT)
        self._file.seek(size, os.SEEK_CUR)
